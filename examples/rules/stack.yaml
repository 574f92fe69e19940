# yaml-language-server: $schema=../../docs/rules.schema.json
domain: stack
on_failure: local # While Redis is away, each instance grants its share of a limit.
limits:
  - {name: user-rate, per: user, rate: 100/m, burst: 50}
  - {name: user-concurrency, per: user, concurrency: 20}

  # Past 80 requests in flight, only critical ones get in. The others get 503.
  - name: fleet
    concurrency: 100
    reserve: {share: 20%, when: {priority: critical}}
