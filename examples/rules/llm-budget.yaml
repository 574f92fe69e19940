# yaml-language-server: $schema=../../docs/rules.schema.json
domain: llm
on_failure: local # While Redis is away, each instance grants its share of a limit.
limits:
  # Callers state their cost in tokens: an estimate first, and the truth afterwards.
  - {name: tokens, per: user, rate: "10,000/h"}
  - name: monthly-tokens
    per: user
    rate: 1,000,000/month
    algorithm: fixed_window
    timezone: America/New_York

  # This one counts requests, whatever they cost.
  - {name: requests, per: user, rate: 60/h, cost: 1}
