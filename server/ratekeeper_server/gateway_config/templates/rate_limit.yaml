name: envoy.filters.http.ratelimit
typed_config:
  "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
  domain: $domain
  timeout: 6s # a leaky bucket holds a request for up to 80% of this
  failure_mode_deny: $fails_closed # true refuses requests that got no verdict
  rate_limited_as_resource_exhausted: true # gRPC callers would retry UNAVAILABLE
  $reply_headers
  rate_limit_service:
    transport_api_version: V3
    grpc_service:
      envoy_grpc: {cluster_name: $cluster}
      $token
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
  $rate_limits
