# Build the image from the Dockerfile and push it, then set `image` and the Secret's URL below.
# kubernetes-envoy.yaml has a gateway for these pods.
apiVersion: v1
kind: ConfigMap
metadata: {name: ratekeeper-rules}
data:
  shop.yaml: |
    domain: shop
    on_failure: local # While Redis is away, each instance grants its share of a limit.
    limits:
      - {name: login, when: {path: /login}, per: client_ip, rate: 5/m, algorithm: sliding_log}
---
apiVersion: v1
kind: Secret
metadata: {name: ratekeeper}
stringData:
  RATEKEEPER_REDIS: redis://redis:6379
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ratekeeper}
spec:
  replicas: 2
  selector: {matchLabels: {app: ratekeeper}}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  template:
    metadata: {labels: {app: ratekeeper}}
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: ratekeeper
          image: ratekeeper:0.1.0
          command: [ratekeeper, serve, /rules]
          envFrom: [{secretRef: {name: ratekeeper}}]
          ports:
            - {name: grpc, containerPort: 8081}
            - {name: http, containerPort: 8080}
          readinessProbe: {httpGet: {path: /healthcheck, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /livez, port: http}, initialDelaySeconds: 10}
          # Gateways go on sending for a moment after a pod is withdrawn.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          # Each figure has 128Mi for the standby: its 64 MB (--standby-memory), its overhead, and
          # the list of what Redis has yet to be told. Its socket is in /dev/shm, so it needs no volume.
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 640Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Not by subPath, which would never see an update.
          volumeMounts: [{name: rules, mountPath: /rules, readOnly: true}]
      volumes: [{name: rules, configMap: {name: ratekeeper-rules}}]
---
apiVersion: v1
kind: Service
metadata: {name: ratekeeper}
spec:
  clusterIP: None # so that gRPC callers see every pod, and spread their calls
  selector: {app: ratekeeper}
  ports:
    - {name: grpc, port: 8081, appProtocol: grpc}
    - {name: http, port: 8080}
