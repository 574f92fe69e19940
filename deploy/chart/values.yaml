# A release needs an image, rules and a Redis. docs/kubernetes.md has a complete example.

# No image is published, so build the Dockerfile and name the result here, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The rules are either file names with their text, or the name of a ConfigMap of your own.
rules: {}
existingConfigMap: ""

# Each key of this Secret becomes a variable, such as RATEKEEPER_REDIS, RATEKEEPER_TOKEN and
# RATEKEEPER_SECRET. The chart makes no Secret, because Helm shows a release's values to its readers.
existingSecret: ""

redis:
  # A URL with a password belongs in the Secret instead.
  url: ""
  # The trial Redis is one pod with no password and no disk, so its restart forgets everything.
  trial:
    enabled: false
    image: redis:7

# With a Secret of the type kubernetes.io/tls, the gRPC and HTTP ports speak TLS.
tlsSecret: ""

# Every other option of `ratekeeper serve` is a variable, as in `RATEKEEPER_LOG_FORMAT: json`.
env: {}
# These volumes hold files that the options name, such as the authority of Redis's certificate.
extraVolumes: []
extraVolumeMounts: []

replicas: 2
# Each further worker needs a core and about 128Mi more.
workers: 1
# Both memory figures have 128Mi for the standby: its 64 MB, its overhead, and its unsent counts.
resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 640Mi}

# A withdrawn pod goes on answering for this long, because callers still find it in DNS. The
# default covers a cache of 30 s, Envoy's usual refresh of 5 s, and a first health check.
withdrawalSeconds: 40

service:
  # A headless Service shows every pod to gRPC callers, which then spread their calls. A caller
  # that resolves a name only once, as nginx does, needs the one stable address that false gives.
  headless: true

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Whoever reaches a port can spend any caller's tokens, so only this namespace may by default.
networkPolicy:
  enabled: true
  from:
    - podSelector: {}

# The ServiceMonitor needs the Prometheus Operator, and Prometheus must be in `networkPolicy.from`.
serviceMonitor:
  enabled: false
  labels: {}
  # These fields join the endpoint, as `authorization` must for a token and `tlsConfig` for TLS.
  endpoint: {}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
