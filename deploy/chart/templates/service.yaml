apiVersion: v1
kind: Service
metadata:
  name: {{ include "ratekeeper.name" . }}
  labels: {{- include "ratekeeper.labels" . | nindent 4 }}
spec:
  {{- if .Values.service.headless }}
  clusterIP: None # gRPC callers then see every pod, and spread their calls.
  {{- end }}
  selector: {app: {{ include "ratekeeper.name" . }}}
  ports:
    - {name: grpc, port: 8081, appProtocol: {{ ternary "grpc" "tls" (empty .Values.tlsSecret) }}}
    - {name: http, port: 8080, appProtocol: {{ include "ratekeeper.scheme" . }}}
