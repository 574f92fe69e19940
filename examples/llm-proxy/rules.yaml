# yaml-language-server: $schema=../../docs/rules.schema.json
domain: llm-proxy
# These limits have no `on_failure: local`, since an estimate cannot be settled while Redis is away.
# The proxy refuses calls then, so that it spends no money that it cannot count.
headers: all
limits:
  - {name: requests, per: user, rate: 60/m}
  - {name: input, per: user, rate: "200,000/d", algorithm: fixed_window, counts: input}
  - {name: output, per: user, rate: "40,000/d", algorithm: fixed_window, counts: output}
  - {name: dollars, per: user, rate: 2.50/month, algorithm: fixed_window, counts: usd, decimals: 6}
