# examples/envoy/envoy.yaml, cut down to the demo's rules, with the compose file's host names.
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
                route_config:
                  virtual_hosts:
                    - name: shop
                      domains: ["*"]
                      routes: [{match: {prefix: /}, route: {cluster: app}}]
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: shop
                      timeout: 6s # a leaky bucket holds a request for up to 80% of this
                      failure_mode_deny: false # true refuses requests that got no verdict
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: ratekeeper}}
                      # Envoy drops a descriptor if one of its headers is missing, so each
                      # attribute has its own. Add one for each header that your rules name.
                      rate_limits:
                        - actions: [{remote_address: {}}]
                        - actions: [{request_headers: {header_name: ":path", descriptor_key: path}}]
                        - actions: # with every value, if it is repeated
                            - extension:
                                name: header:x-api-key
                                typed_config:
                                  "@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput
                                  header_name: x-api-key
                        - apply_on_stream_done: true # gives slots back
                          actions:
                            - metadata:
                                descriptor_key: ratekeeper.lease
                                metadata_key: {key: envoy.filters.http.ratelimit, path: [{key: lease}]}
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
              - endpoint: {address: {socket_address: {address: backend, port_value: 9000}}}
    - name: ratekeeper
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: ratekeeper
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: ratekeeper-1, port_value: 8081}}}
              - endpoint: {address: {socket_address: {address: ratekeeper-2, port_value: 8081}}}
