{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ratekeeper.name" . }}
  labels: {{- include "ratekeeper.labels" . | nindent 4 }}
spec:
  podSelector: {matchLabels: {app: {{ include "ratekeeper.name" . }}}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8081}, {port: 8080}]
      from: {{- toYaml .Values.networkPolicy.from | nindent 8 }}
{{- end }}
