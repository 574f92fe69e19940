# yaml-language-server: $schema=../../docs/rules.schema.json
domain: shop # This is the domain that examples/nginx/ratekeeper.conf asks for.
on_failure: local # While Redis is away, each instance grants its share of a limit.
headers: all
accounts: {by: "header:X-Api-Key"}
limits:
  # An organisation's keys share its quota. The first rate is the free plan's, and also that of
  # any plan which no case names. Keys without an account have no `org`, and so share one quota.
  - name: monthly
    per: org
    rate: 1,000/month
    algorithm: fixed_window
    starts: billing_day
    refund_on: 5xx
    cases:
      - {when: {plan: pro}, rate: "1,000,000/month"}
      - {when: {path: /export}, cost: 10}

  - name: burst
    per: org
    rate: 60/m
    cases:
      - {when: {plan: pro}, rate: 6000/m}
