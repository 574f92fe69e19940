# envoyproxy/ratelimit's format, with Ratekeeper's `on_failure`, and its settings in two of the limits.
domain: edge
on_failure: local # While Redis is away, each instance grants its share of a limit.
descriptors:
  # Five logins in any minute, for each address. Envoy sends this descriptor only for /login.
  - key: remote_address
    rate_limit:
      name: login
      rate: 5/m
      algorithm: sliding_log

  # Two exports at a time, over all gateways.
  - key: pool
    value: exports
    rate_limit:
      name: exports
      concurrency: 2

  # As envoyproxy/ratelimit would count it: a fixed window for each key.
  - key: api_key
    rate_limit:
      name: api
      unit: day
      requests_per_unit: 1000
