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

      - alert: RatekeeperLimitingLocally
        expr: sum by (job) (rate(ratekeeper_local_total[2m])) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The standbys decide {{ $value | humanize }} requests a second"
          description: Redis gives no verdicts, so each instance grants its share of a limit.

      - alert: RatekeeperUseUnsent
        expr: ratekeeper_unsent_buckets > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has use in {{ $value }} buckets that Redis lacks"
          description: Keep it running until Redis is back and has it, or that use is lost.

      - alert: RatekeeperStandbyAway
        expr: ratekeeper_standby_needed > ratekeeper_standby_up
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no standby that answers"
          description: "In an outage, `on_failure: local` would act as `error`. Its log says why."

      - alert: RatekeeperRedisFilling
        expr: max by (job) (ratekeeper_redis_used_bytes / (ratekeeper_redis_cap_bytes > 0)) > 0.7
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Redis is {{ $value | humanizePercentage }} full"
          description: From 75%, limits that make many keys are closed. Raise `maxmemory`.

      - alert: RatekeeperLimitClosed
        expr: max by (job, domain, limit) (ratekeeper_limit_closed) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.domain }}/{{ $labels.limit }} makes no new keys in Redis"
          description: Its new callers get each instance's share. If this is no flood, raise `maxmemory`.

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
        expr: ratekeeper_rules_stale > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused new rules"
          description: The old rules stay in force, but a restart would fail. `ratekeeper doctor` says why.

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
