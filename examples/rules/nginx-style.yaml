# yaml-language-server: $schema=../../docs/rules.schema.json
domain: nginx-style
on_failure: local # While Redis is away, each instance grants its share of a limit.
access:
  - deny: 192.168.1.2
  - allow: [192.168.1.1/24, 127.0.0.1]
  - deny: all
limits:
  # limit_req zone=one, with rate=1r/s
  - {name: strict, when: {path: /strict}, per: client_ip, rate: 1r/s, algorithm: leaky_bucket}

  # limit_req zone=one burst=3
  - name: queued
    when: {path: /queued}
    per: client_ip
    rate: 1r/s
    algorithm: leaky_bucket
    burst: 3

  # limit_req zone=one burst=3 nodelay
  - {name: nodelay, when: {path: /nodelay}, per: client_ip, rate: 1r/s, burst: 4}

  # limit_conn addr 1
  - {name: downloads, when: {path: /download/*}, per: client_ip, concurrency: 1}
