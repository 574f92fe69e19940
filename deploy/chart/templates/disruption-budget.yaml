{{- if .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "ratekeeper.name" . }}
  labels: {{- include "ratekeeper.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector: {matchLabels: {app: {{ include "ratekeeper.name" . }}}}
{{- end }}
