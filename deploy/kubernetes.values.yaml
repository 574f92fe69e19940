# `make generated` renders kubernetes.yaml from the chart with these values.
image: ratekeeper:0.2.0.dev0
existingSecret: ratekeeper
rules:
  shop.yaml: |
    domain: shop
    on_failure: local # While Redis is away, each instance grants its share of a limit.
    limits:
      - {name: login, when: {path: /login}, per: client_ip, rate: 5/m, algorithm: sliding_log}
