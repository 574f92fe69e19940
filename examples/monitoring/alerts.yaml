# Prometheus alert rules: list this file under `rule_files`, and scrape /metrics on each instance's
# HTTP port. Instances that share a Redis and rules are expected to share a `job`.
groups:
  - name: ratekeeper
    rules:
      - alert: RatekeeperAbsent
        expr: absent(ratekeeper_redis_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Ratekeeper instance can be scraped
          description: Gateways that fail open are letting everything through.

      - alert: RatekeeperRedisAway
        expr: ratekeeper_redis_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis"
          description: Failure policies are deciding. Run `ratekeeper doctor`.

      - alert: RatekeeperRequestsFail
        expr: sum by (job) (rate(ratekeeper_unavailable_total[2m])) > 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanize }} requests a second get no verdict"
          description: Redis is slow or away, or the instances are overloaded.

      - alert: RatekeeperDegraded
        expr: sum by (job) (rate(ratekeeper_degraded_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "`on_failure` decides {{ $value | humanize }} requests a second"
          description: These are not counted in Redis. Run `ratekeeper doctor`.

      - alert: RatekeeperOverloaded
        expr: rate(ratekeeper_shed_connections_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is shedding load"
          description: Add workers or instances.

      - alert: RatekeeperSlow
        # Envoy stops waiting after 20 ms by default.
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(ratekeeper_latency_seconds_bucket[5m]))
          ) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of decisions on {{ $labels.instance }} take more than 20 ms"
          description: Look at the CPU of the instance and of Redis, and at the network between.

      - alert: RatekeeperReloadFailed
        expr: increase(ratekeeper_reload_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused new rules"
          description: The old rules stay in force, but a restart would fail. Its log says why.

      - alert: RatekeeperRulesDiffer
        expr: count by (job) (count by (job, version) (ratekeeper_rules_info)) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Instances run {{ $value }} versions of the rules"
          description: "`ratekeeper doctor` shows which instance runs which."

      - alert: RatekeeperCountersEvicted
        # Every instance reports the same Redis, so they are not summed.
        expr: max by (job) (rate(ratekeeper_redis_evicted_keys_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Redis is evicting keys
          description: A caller whose counter is evicted starts afresh. Raise `maxmemory`.

      - alert: RatekeeperLimitRefusesMost
        expr: |
          sum by (job, domain, limit) (rate(ratekeeper_decisions_total{result="refused"}[5m])) > 1
          and
          sum by (job, domain, limit) (rate(ratekeeper_decisions_total{result="refused"}[5m]))
            / sum by (job, domain, limit) (rate(ratekeeper_decisions_total[5m])) > 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.domain }}/{{ $labels.limit }} refuses most of its requests"
          description: A flood, or a limit that is too tight. The dashboard shows who is refused.
