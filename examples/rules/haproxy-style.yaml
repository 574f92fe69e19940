# yaml-language-server: $schema=../../docs/rules.schema.json
domain: haproxy-style
on_failure: local # While Redis is away, each instance grants its share of a limit.
limits:
  # A stick table with http_req_rate(10s), denying above 20. A client that keeps trying stays out.
  - name: requests
    per: client_ip
    rate: 20/10s
    algorithm: sliding_window
    count_denied: true

  - name: signup
    when: {path: /signup}
    per: client_ip
    rate: 3/h
    algorithm: sliding_window
    response: {redirect: /challenge}

  - name: probes
    when: {path: ["*.php", /.git/*]}
    rate: 0/s
    response: drop
