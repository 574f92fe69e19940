# Envoy on port 10000, in front of an application on 9000. It asks Ratekeeper, on 8081, about every
# request, and leaves all matching to a rule file with `limits`.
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
                access_log: # `ratekeeper replay` reads this format
                  - name: stdout
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog}
                route_config:
                  virtual_hosts:
                    - name: shop
                      domains: ["*"]
                      routes: [{match: {prefix: /}, route: {cluster: app}}]
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: shop # as in your rule file
                      timeout: 6s # a leaky bucket holds a request for up to 80% of this
                      failure_mode_deny: false # true refuses requests that got no verdict
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: ratekeeper}}
                      # Envoy drops a descriptor if one of its headers is missing, so each
                      # attribute has its own. Add one for each header that your rules name.
                      rate_limits:
                        - actions: [{remote_address: {}}]
                        - actions: [{request_headers: {header_name: ":method", descriptor_key: method}}]
                        - actions: [{request_headers: {header_name: ":authority", descriptor_key: host}}]
                        - actions: [{request_headers: {header_name: ":path", descriptor_key: path}}]
                        # `request_headers` would send only the first value of a repeated header.
                        - actions:
                            - extension:
                                name: "header:cookie"
                                typed_config:
                                  "@type": type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput
                                  header_name: cookie
                        - actions:
                            - extension:
                                name: "header:x-api-key"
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
                # The protocol can only say 429. Add a mapper for each other status that your rules use.
                local_reply_config:
                  mappers:
                    - status_code: 403
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {double_match: {exact: 403}}}
                    - status_code: 503
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {double_match: {exact: 503}}}
                    - status_code: 302
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {double_match: {exact: 302}}}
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
