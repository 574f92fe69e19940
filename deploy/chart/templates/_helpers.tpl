{{/* The name leaves room for the longest suffix within a label's 63 characters. */}}
{{- define "ratekeeper.name" -}}
{{- $name := ternary .Release.Name (printf "%s-ratekeeper" .Release.Name) (contains "ratekeeper" .Release.Name) -}}
{{- $name | trunc 57 | trimSuffix "-" -}}
{{- end }}

{{/* Selectors use only the label `app`, which tells releases and the trial Redis apart. */}}
{{- define "ratekeeper.labels" -}}
app: {{ include "ratekeeper.name" . }}
app.kubernetes.io/name: ratekeeper
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* These settings of a pod meet the restricted Pod Security level. The argument is its user. */}}
{{- define "ratekeeper.restrictedPod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* These settings of a container meet the same level. */}}
{{- define "ratekeeper.restrictedContainer" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The scheme of the HTTP port is the same for the probes and for Prometheus. */}}
{{- define "ratekeeper.scheme" -}}
{{ ternary "http" "https" (empty .Values.tlsSecret) }}
{{- end }}
