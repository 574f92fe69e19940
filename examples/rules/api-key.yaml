# yaml-language-server: $schema=../../docs/rules.schema.json
domain: api
on_failure: local # While Redis is away, each instance grants its share of a limit.
limits:
  # Requests without a key share one bucket.
  - name: api
    when: {path: /api/*}
    per: header:X-Api-Key
    rate: 100/m
    burst: 20
