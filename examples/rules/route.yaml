# yaml-language-server: $schema=../../docs/rules.schema.json
domain: route
on_failure: local # While Redis is away, each instance grants its share of a limit.
limits:
  # Without `per`, all callers share the bucket.
  - name: search
    when: {path: /search}
    rate: 30/m
