name: $name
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
$tls
$endpoints
