{{- if .Values.redis.trial.enabled -}}
{{- $name := printf "%s-redis" (include "ratekeeper.name" .) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {app: {{ $name }}}
spec:
  replicas: 1
  selector: {matchLabels: {app: {{ $name }}}}
  # Two of these pods at once would each grant the whole limit.
  strategy: {type: Recreate}
  template:
    metadata:
      labels: {app: {{ $name }}}
    spec:
      {{- include "ratekeeper.restrictedPod" 999 | nindent 6 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: redis
          image: {{ .Values.redis.trial.image | quote }}
          command: [redis-server, --save, "", --protected-mode, "no", --maxmemory, 128mb, --maxmemory-policy, volatile-lru]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
          resources:
            requests: {cpu: 100m, memory: 192Mi}
            limits: {memory: 256Mi}
          {{- include "ratekeeper.restrictedContainer" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {app: {{ $name }}}
spec:
  selector: {app: {{ $name }}}
  ports: [{name: redis, port: 6379, appProtocol: tcp}]
---
# This Redis has no password, so it has its policy whatever `networkPolicy` says.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {app: {{ $name }}}
spec:
  podSelector: {matchLabels: {app: {{ $name }}}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from: [{podSelector: {matchLabels: {app: {{ include "ratekeeper.name" . }}}}}]
{{- end }}
