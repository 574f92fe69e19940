# yaml-language-server: $schema=../../docs/rules.schema.json
# envoy.yaml is what `ratekeeper gateway envoy` prints for this file. These rules need so much of
# Envoy that it also serves ../rules/shop.yaml and ../login/rules.yaml.
domain: shop
access:
  - deny: 192.0.2.0/24
limits:
  - name: login
    when: {method: POST, host: shop.example.com, path: /login}
    per: client_ip
    rate: 5/m
    refund_on: 2xx

  - name: api
    when: {path: /api/*}
    per: header:X-Api-Key
    rate: 100/m

  - name: searches
    when: {path: /search}
    per: cookie:session
    rate: 30/m
    response: {redirect: /challenge}

  - name: exports
    when: {path: /export}
    concurrency: 2
    response: 503
