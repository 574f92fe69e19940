{{/* These checks are not in the schema, because a template's message can name the remedy. */}}
{{- define "ratekeeper.checks" -}}
{{- if not .Values.image }}
  {{- fail "set `image`: none is published, so build the Dockerfile and push it" }}
{{- end }}
{{- if eq (empty .Values.rules) (empty .Values.existingConfigMap) }}
  {{- fail "set either `rules` or `existingConfigMap`" }}
{{- end }}
{{- if and .Values.redis.url .Values.redis.trial.enabled }}
  {{- fail "set `redis.url` or `redis.trial.enabled`, but not both" }}
{{- end }}
{{- if not (or .Values.redis.url .Values.redis.trial.enabled .Values.existingSecret) }}
  {{- fail "name a Redis: `redis.url`, an `existingSecret` with RATEKEEPER_REDIS, or `redis.trial.enabled`" }}
{{- end }}
{{- if regexMatch "://[^/]*:.*@|[?&](password|sentinel_auth)=" .Values.redis.url }}
  {{- fail "`redis.url` has a password: put the URL in `existingSecret`, as RATEKEEPER_REDIS" }}
{{- end }}
{{- range $name, $_ := .Values.rules }}
  {{- if not (regexMatch "(?i)[.](ya?ml|json|txt)$" $name) }}
    {{- fail (printf "`rules` has %s, which would not be read: end a rule file's name in .yaml, and a list's in .txt" $name) }}
  {{- end }}
{{- end }}
{{- range $name, $_ := .Values.env }}
  {{- if regexMatch "^(RATEKEEPER_(REDIS|TOKEN|ADMIN_TOKEN|SECRET)|OTEL_.*_HEADERS)$" $name }}
    {{- fail (printf "%s belongs in `existingSecret`, not in `env`" $name) }}
  {{- end }}
  {{- if regexMatch "^(REDIS_|RUNTIME_|CONFIG_|GRPC_(HOST|PORT|SERVER_)|LIMIT_|TRACING_|SHADOW_MODE$|CACHE_KEY_PREFIX$)" $name }}
    {{- fail (printf "%s is envoyproxy/ratelimit's, and would do nothing here; see docs/operations.md" $name) }}
  {{- end }}
  {{- if regexMatch "^RATEKEEPER_(RULES|GRPC|HTTP|WORKERS|TLS_.*)$" $name }}
    {{- fail (printf "%s cannot be in `env`, because the chart's mounts, ports and probes depend on it" $name) }}
  {{- end }}
{{- end }}
{{- end }}
