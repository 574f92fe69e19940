{{- include "ratekeeper.checks" . }}
{{- $name := include "ratekeeper.name" . }}
{{- $scheme := include "ratekeeper.scheme" . | upper -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "ratekeeper.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector: {matchLabels: {app: {{ $name }}}}
  # A pod is withdrawn only when its successor has stayed ready for a while.
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  minReadySeconds: 5
  template:
    metadata:
      labels: {{- merge (include "ratekeeper.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "ratekeeper.restrictedPod" 65532 | nindent 6 }}
      # After the wait in preStop, the service has up to 18 s to finish its calls and send its counts.
      terminationGracePeriodSeconds: {{ add .Values.withdrawalSeconds 25 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: {{ $name }}}}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: ratekeeper
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [ratekeeper, serve, /rules]
          env:
            - {name: RATEKEEPER_WORKERS, value: {{ .Values.workers | quote }}}
            {{- if .Values.redis.trial.enabled }}
            - {name: RATEKEEPER_REDIS, value: "redis://{{ $name }}-redis:6379"}
            {{- else if .Values.redis.url }}
            - {name: RATEKEEPER_REDIS, value: {{ .Values.redis.url | quote }}}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: RATEKEEPER_TLS_CERT, value: /tls/tls.crt}
            - {name: RATEKEEPER_TLS_KEY, value: /tls/tls.key}
            {{- end }}
            {{- range $variable, $value := .Values.env }}
            - {name: {{ $variable | quote }}, value: {{ $value | quote }}}
            {{- end }}
          {{- with .Values.existingSecret }}
          envFrom: [{secretRef: {name: {{ . | quote }}}}]
          {{- end }}
          ports:
            - {name: grpc, containerPort: 8081}
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /livez, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 60
          # The timeouts are long, because losing a busy pod would only add to the others' load.
          readinessProbe:
            httpGet: {path: /healthcheck, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          # Callers go on finding a withdrawn pod in DNS, and may not know its successor yet.
          lifecycle: {preStop: {exec: {command: [sleep, {{ .Values.withdrawalSeconds | quote }}]}}}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- include "ratekeeper.restrictedContainer" . | nindent 10 }}
          # No mount uses subPath, which would never see an update. The standby needs only /dev/shm.
          volumeMounts:
            - {name: rules, mountPath: /rules, readOnly: true}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: rules, configMap: {name: {{ .Values.existingConfigMap | default (printf "%s-rules" $name) | quote }}}}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ . | quote }}}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
