# yaml-language-server: $schema=../../docs/rules.schema.json
domain: route
limits:
  # Without `per`, all callers share the bucket.
  - name: search
    when: {path: /search}
    rate: 30/m
