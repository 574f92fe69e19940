# yaml-language-server: $schema=../../docs/rules.schema.json
# What `make run` and `docker compose up` serve.
domain: shop
on_failure: local # While Redis is away, each instance grants its share of a limit.
limits:
  - name: login
    when: {path: /login}
    per: client_ip
    rate: 5/m
    algorithm: sliding_log

  - name: api
    when: {path: /api/*}
    per: header:X-Api-Key
    rate: 100/m
    burst: 20

  - name: exports
    when: {path: /export}
    concurrency: 2
