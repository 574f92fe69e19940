# Envoy on port 10000, in front of an application on 9000. It asks two Ratekeeper instances,
# on 8081 and 8082, which serve ../rules/descriptors.yaml from one Redis.
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 10000}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: shop
                use_remote_address: true
                # So that //login and /x/../login take the login route.
                normalize_path: true
                merge_slashes: true
                route_config:
                  virtual_hosts:
                    - name: shop
                      domains: ["*"]
                      routes:
                        - match: {prefix: /login}
                          route:
                            cluster: app
                            rate_limits:
                              - actions:
                                  - remote_address: {}
                        - match: {prefix: /export}
                          route:
                            cluster: app
                            rate_limits:
                              - actions: # take a slot
                                  - generic_key: {descriptor_key: pool, descriptor_value: exports}
                              - actions: # give it back, by the lease that Ratekeeper returned
                                  - metadata:
                                      descriptor_key: ratekeeper.lease
                                      metadata_key:
                                        key: envoy.filters.http.ratelimit
                                        path: [{key: lease}]
                                apply_on_stream_done: true
                        - match: {prefix: /}
                          route:
                            cluster: app
                            rate_limits:
                              - actions:
                                  - request_headers: {header_name: x-api-key, descriptor_key: api_key}
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: edge
                      timeout: 0.25s
                      failure_mode_deny: false # true refuses requests that got no verdict
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      enable_retry_after_header: true
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: ratekeeper}}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: app
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9000}}}
    - name: ratekeeper
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: ratekeeper
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8082}}}
