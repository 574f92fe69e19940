# Past this many open requests, Envoy answers 503. Otherwise a flood's checks would
# time out, and go in unchecked. An equal minimum and maximum make the bound fixed.
name: envoy.filters.http.adaptive_concurrency
typed_config:
  "@type": type.googleapis.com/envoy.extensions.filters.http.adaptive_concurrency.v3.AdaptiveConcurrency
  gradient_controller_config:
    concurrency_limit_params: {max_concurrency_limit: 20000, concurrency_update_interval: 1s}
    min_rtt_calc_params: {min_concurrency: 20000, interval: 60s}
