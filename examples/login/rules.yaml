# yaml-language-server: $schema=../../docs/rules.schema.json
domain: shop # This is the domain that examples/envoy/envoy.yaml asks for.
on_failure: local # While Redis is away, each instance grants its share of a limit.
limits:
  # Each user gets five tries, from all addresses together. A try is counted before the password
  # is checked, so parallel guesses gain nothing. The right password clears the count.
  - name: login
    when: {method: POST, path: "/users/{name}/login"}
    per: "param:name"
    ignore_case: true
    rate: 5/15m
    algorithm: sliding_log
    reset_on: 2xx
    block_for: [15m, 1h, 24h]

  # This stops one address from trying a password on many users. A success gives back only its own
  # try, or a guesser could clear the count by logging in to an account of their own.
  - name: guesses
    when: {method: POST, path: "/users/{name}/login"}
    per: client_ip
    rate: 30/h
    refund_on: 2xx

  # An address that asks for many missing pages is refused everywhere.
  - name: scanners
    per: client_ip
    rate: 20/m
    algorithm: sliding_log
    count_on: 404
    block_for: [10m, 1h, 24h]
