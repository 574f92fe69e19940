# `make generated` renders this file from the chart. In your copy, set `image` and the rules. Then:
#   kubectl create secret generic ratekeeper --from-literal RATEKEEPER_REDIS=redis://HOST:6379
# kubernetes-envoy.yaml has a gateway for these pods.
---
# Source: ratekeeper/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ratekeeper
  labels:
    app: ratekeeper
    app.kubernetes.io/name: ratekeeper
    app.kubernetes.io/instance: "ratekeeper"
spec:
  podSelector: {matchLabels: {app: ratekeeper}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8081}, {port: 8080}]
      from:
        - podSelector: {}

---
# Source: ratekeeper/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ratekeeper
  labels:
    app: ratekeeper
    app.kubernetes.io/name: ratekeeper
    app.kubernetes.io/instance: "ratekeeper"
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: ratekeeper}}

---
# Source: ratekeeper/templates/rules.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: ratekeeper-rules
  labels:
    app: ratekeeper
    app.kubernetes.io/name: ratekeeper
    app.kubernetes.io/instance: "ratekeeper"
data:
  shop.yaml: |
    domain: shop
    on_failure: local # While Redis is away, each instance grants its share of a limit.
    limits:
      - {name: login, when: {path: /login}, per: client_ip, rate: 5/m, algorithm: sliding_log}


---
# Source: ratekeeper/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: ratekeeper
  labels:
    app: ratekeeper
    app.kubernetes.io/name: ratekeeper
    app.kubernetes.io/instance: "ratekeeper"
spec:
  clusterIP: None # gRPC callers then see every pod, and spread their calls.
  selector: {app: ratekeeper}
  ports:
    - {name: grpc, port: 8081, appProtocol: grpc}
    - {name: http, port: 8080, appProtocol: http}

---
# Source: ratekeeper/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ratekeeper
  labels:
    app: ratekeeper
    app.kubernetes.io/name: ratekeeper
    app.kubernetes.io/instance: "ratekeeper"
spec:
  replicas: 2
  selector: {matchLabels: {app: ratekeeper}}
  # A pod is withdrawn only when its successor has stayed ready for a while.
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  minReadySeconds: 5
  template:
    metadata:
      labels:
        app: ratekeeper
        app.kubernetes.io/instance: ratekeeper
        app.kubernetes.io/name: ratekeeper
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      # After the wait in preStop, the service has up to 18 s to finish its calls and send its counts.
      terminationGracePeriodSeconds: 65
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: ratekeeper}}
      containers:
        - name: ratekeeper
          image: "ratekeeper:0.2.0.dev0"
          imagePullPolicy: IfNotPresent
          command: [ratekeeper, serve, /rules]
          env:
            - {name: RATEKEEPER_WORKERS, value: "1"}
          envFrom: [{secretRef: {name: "ratekeeper"}}]
          ports:
            - {name: grpc, containerPort: 8081}
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /livez, port: http, scheme: HTTP}
            periodSeconds: 2
            failureThreshold: 60
          # The timeouts are long, because losing a busy pod would only add to the others' load.
          readinessProbe:
            httpGet: {path: /healthcheck, port: http, scheme: HTTP}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: http, scheme: HTTP}
            timeoutSeconds: 5
          # Callers go on finding a withdrawn pod in DNS, and may not know its successor yet.
          lifecycle: {preStop: {exec: {command: [sleep, "40"]}}}
          resources:
            limits:
              memory: 640Mi
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # No mount uses subPath, which would never see an update. The standby needs only /dev/shm.
          volumeMounts:
            - {name: rules, mountPath: /rules, readOnly: true}
      volumes:
        - {name: rules, configMap: {name: "ratekeeper-rules"}}
