{{- if .Values.serviceMonitor.enabled -}}
{{- $endpoint := dict "port" "http" "path" "/metrics" "scheme" (include "ratekeeper.scheme" .) -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "ratekeeper.name" . }}
  labels: {{- merge (include "ratekeeper.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector: {matchLabels: {app: {{ include "ratekeeper.name" . }}}}
  endpoints: {{- mergeOverwrite $endpoint .Values.serviceMonitor.endpoint | list | toYaml | nindent 4 }}
{{- end }}
