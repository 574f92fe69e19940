# Envoy in front of the Service `app`, on port 9000. It asks the pods of kubernetes.yaml about every
# request, with the settings of examples/envoy/envoy.yaml.
apiVersion: v1
kind: ConfigMap
metadata: {name: ratekeeper-envoy}
data:
  envoy.yaml: |
    static_resources:
      listeners:
        - address: {socket_address: {address: 0.0.0.0, port_value: 10000}}
          filter_chains:
            - filters:
                - name: envoy.filters.network.http_connection_manager
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                    stat_prefix: shop
                    use_remote_address: true
                    http2_protocol_options: {max_concurrent_streams: 100}
                    route_config:
                      virtual_hosts:
                        - name: shop
                          domains: ["*"]
                          routes: [{match: {prefix: /}, route: {cluster: app}}]
                    http_filters:
                      # Past this many open requests, Envoy answers 503. Otherwise a flood's checks would
                      # time out, and go in unchecked. An equal minimum and maximum make the bound fixed.
                      - name: envoy.filters.http.adaptive_concurrency
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.adaptive_concurrency.v3.AdaptiveConcurrency
                          gradient_controller_config:
                            concurrency_limit_params: {max_concurrency_limit: 20000, concurrency_update_interval: 1s}
                            min_rtt_calc_params: {min_concurrency: 20000, interval: 60s}
                      - name: envoy.filters.http.ratelimit
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                          domain: shop
                          timeout: 6s # a leaky bucket holds a request for up to 80% of this
                          failure_mode_deny: false # true refuses requests that got no verdict
                          rate_limited_as_resource_exhausted: true # gRPC callers would retry UNAVAILABLE
                          rate_limit_service:
                            transport_api_version: V3
                            grpc_service:
                              envoy_grpc: {cluster_name: ratekeeper}
                              # A call that was cut off goes to another instance, since counting a
                              # request twice is better than not at all.
                              retry_policy:
                                retry_on: connect-failure,refused-stream,reset
                                num_retries: 3
                                # Envoy also takes `max_interval` as each try's timeout, so keep it above `timeout`.
                                retry_back_off: {base_interval: 0.01s, max_interval: 60s}
                                host_selection_retry_max_attempts: 5
                                retry_host_predicate:
                                  - name: envoy.retry_host_predicates.previous_hosts
                                    typed_config: {"@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate}
                          # Envoy drops a descriptor if one of its headers is missing, so each
                          # attribute has its own. Add one for each header that your rules name.
                          rate_limits:
                            - actions: [{remote_address: {}}]
                            - actions: [{request_headers: {header_name: ":method", descriptor_key: method}}]
                            - actions: [{request_headers: {header_name: ":path", descriptor_key: path}}]
                            - actions: # with every value, if it is repeated
                                - extension:
                                    name: header:x-api-key
                                    typed_config:
                                      "@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput
                                      header_name: x-api-key
                            - apply_on_stream_done: true # This gives slots back, and reports the response.
                              actions:
                                - metadata:
                                    descriptor_key: ratekeeper.lease
                                    metadata_key: {key: envoy.filters.http.ratelimit, path: [{key: lease}]}
                                - metadata:
                                    descriptor_key: ratekeeper.status
                                    metadata_key: {key: ratekeeper, path: [{key: status}]}
                                    default_value: "499" # The client left before there was a response.
                                - metadata:
                                    descriptor_key: ratekeeper.cost
                                    metadata_key: {key: ratekeeper, path: [{key: cost}]}
                                    skip_if_absent: true
                      # Keep this next to the router, where it sees the response before other filters change it.
                      - name: envoy.filters.http.header_to_metadata
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                          response_rules:
                            - {header: ":status", on_header_present: {metadata_namespace: ratekeeper, key: status}}
                            - {header: ratekeeper-cost, on_header_present: {metadata_namespace: ratekeeper, key: cost}, remove: true}
                      - name: envoy.filters.http.router
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
      clusters:
        - name: app
          type: STRICT_DNS
          dns_lookup_family: V4_ONLY
          load_assignment:
            cluster_name: app
            endpoints:
              - lb_endpoints:
                  - endpoint: {address: {socket_address: {address: app, port_value: 9000}}}
        - name: ratekeeper
          type: STRICT_DNS
          dns_lookup_family: V4_ONLY
          dns_refresh_rate: 1s # Envoy must find a new pod before the old one stops.
          ignore_health_on_host_removal: true
          connect_timeout: 4s
          # A call past one of these bounds fails, and its request goes in unchecked. So they are out of
          # reach, and the bound is the first HTTP filter's, which refuses the end user.
          circuit_breakers:
            thresholds: [{max_requests: 1000000000, max_pending_requests: 1000000000, max_retries: 1000000000}]
          health_checks:
            - {grpc_health_check: {}, timeout: 1s, interval: 1s, no_traffic_interval: 1s, unhealthy_threshold: 1, healthy_threshold: 1}
          # Envoy asks instances that have failed their health check only when all have.
          common_lb_config: {healthy_panic_threshold: {value: 1}}
          typed_extension_protocol_options:
            envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
              "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
              explicit_http_config:
                http2_protocol_options:
                  # A failed health check leaves open calls waiting. An unanswered ping ends them
                  # early enough for another instance to answer.
                  connection_keepalive: {interval: 0.5s, timeout: 2s}
                  # Envoy would take its own backlog of frames for an attack, and close the connection.
                  max_outbound_frames: 1000000000
                  max_outbound_control_frames: 1000000000
          load_assignment:
            cluster_name: ratekeeper
            endpoints:
              - lb_endpoints:
                  - endpoint: {address: {socket_address: {address: ratekeeper, port_value: 8081}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ratekeeper-envoy}
spec:
  replicas: 2
  selector: {matchLabels: {app: ratekeeper-envoy}}
  template:
    metadata: {labels: {app: ratekeeper-envoy}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: envoy
          image: envoyproxy/envoy:v1.40.2
          command: [envoy, --config-path, /config/envoy.yaml, --disable-hot-restart]
          ports: [{name: http, containerPort: 10000}]
          readinessProbe: {tcpSocket: {port: http}, periodSeconds: 2}
          # Callers go on connecting for a moment after a pod is withdrawn.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources:
            requests: {cpu: 250m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: config, mountPath: /config, readOnly: true}]
      volumes: [{name: config, configMap: {name: ratekeeper-envoy}}]
---
apiVersion: v1
kind: Service
metadata: {name: ratekeeper-envoy}
spec:
  selector: {app: ratekeeper-envoy}
  ports: [{name: http, port: 80, targetPort: http}]
