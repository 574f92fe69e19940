{{- with .Values.rules }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ratekeeper.name" $ }}-rules
  labels: {{- include "ratekeeper.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{ end }}
