# yaml-language-server: $schema=../../docs/rules.schema.json
domain: login
on_failure: local # While Redis is away, each instance grants its share of a limit.
limits:
  # Five tries in any minute from one address. The sixth earns a quarter of an hour outside.
  - name: login
    when: {method: POST, path: /login}
    per: client_ip
    rate: 5/m
    algorithm: sliding_log
    block_for: 15m
