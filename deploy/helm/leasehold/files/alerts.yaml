# Prometheus alert rules, for `rule_files` or the chart's `metrics.alerts`. The scrape jobs' names must begin with
# "leasehold", and the controllers of one ledger must share one job.
groups:
  - name: leasehold-controllers
    rules:
      - alert: LeaseholdTargetDown
        expr: up{job=~"leasehold.*"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. It is down, or the metrics token has expired."

      # A deleted pod has no `up` series either, so this compares with the past.
      - alert: LeaseholdNoController
        expr: max by (job) (max_over_time(leasehold_memory_budget_bytes[6h])) unless max by (job) (leasehold_memory_budget_bytes)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No controller of {{ $labels.job }} reports metrics."

      - alert: LeaseholdPoolWithoutLeader
        expr: max by (job, pool) (leasehold_pool_role) unless max by (job, pool) (leasehold_pool_role{role="leader"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Pool {{ $labels.pool }} has no leader, and answers no request."

      - alert: LeaseholdPoolNotServed
        expr: leasehold_pool_role{role=~"faulted|halted"}
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} is {{ $labels.role }} on {{ $labels.instance }}. Run `leasehold controllers`."

      - alert: LeaseholdCriticalFault
        expr: leasehold_fault{severity="critical"}
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has the fault {{ $labels.kind }}, and is not ready."

      - alert: LeaseholdFault
        expr: leasehold_fault{severity="error"}
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has the fault {{ $labels.kind }}."

      - alert: LeaseholdMemoryBudgetHigh
        expr: leasehold_memory_budget_used_bytes / leasehold_memory_budget_bytes > 0.4
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory budget. From 50%, submits can be rejected."

      - alert: LeaseholdSlowLedger
        expr: histogram_quantile(0.99, sum by (job, le) (rate(leasehold_commit_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The slowest 1% of commits take over 250 ms."

      - alert: LeaseholdStandbyLagging
        expr: leasehold_projection_lag_events{store="memory"} > 100000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is {{ $value }} events behind in pool {{ $labels.pool }}, so a takeover would be slow."

  - name: leasehold-pools
    rules:
      - alert: LeaseholdWorkWaiting
        expr: max by (job, pool, pool_key) (leasehold_oldest_wait_seconds) > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Runnable work in pool {{ $labels.pool }} has waited {{ $value | humanizeDuration }} for a member."

      - alert: LeaseholdUnroutableWork
        expr: max by (job, pool, pool_key) (leasehold_unroutable_executions) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No member takes {{ $value }} executions in pool {{ $labels.pool }}."

      - alert: LeaseholdUnassignedContainers
        expr: max by (job, pool) (leasehold_containers{status="unassigned"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} containers in pool {{ $labels.pool }} have no worker."

      - alert: LeaseholdProcessesTimingOut
        expr: sum by (job, pool) (increase(leasehold_declared_dead_total[15m])) > 5
        labels: { severity: warning }
        annotations:
          summary: "Over 5 processes of pool {{ $labels.pool }} stopped sending heartbeats in 15 minutes."

      - alert: LeaseholdRelayLagging
        expr: max by (job, pool) (leasehold_relay_lag_events) > 100000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The relay of pool {{ $labels.pool }} is {{ $value }} events behind."

      - alert: LeaseholdRemovalPending
        expr: max by (job, pool) (leasehold_pending_removals) > 0
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has had an incomplete trim, content expiry or erasure for 6 hours."

  - name: leasehold-supervisors
    rules:
      # The range keeps it firing while a process is tried between two quarantines.
      - alert: LeaseholdCrashLoop
        expr: max_over_time(leasehold_supervisor_fleets{state="quarantined"}[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The processes of pool {{ $labels.pool }} on {{ $labels.instance }} crash before their first lease."

      - alert: LeaseholdProcessesCrashing
        expr: sum by (job, pool) (increase(leasehold_supervisor_crashes_total[15m]) + increase(leasehold_supervisor_kills_total[15m])) > 5
        labels: { severity: warning }
        annotations:
          summary: "Over 5 processes of pool {{ $labels.pool }} crashed or were killed in 15 minutes."

      # Starting processes count, since with `maxLeases` most processes may be starting at any time.
      - alert: LeaseholdSupervisorBelowTarget
        expr: leasehold_supervisor_target_processes - sum without (state) (leasehold_supervisor_processes) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot start {{ $value }} processes that pool {{ $labels.pool }} needs."

      - alert: LeaseholdSupervisorDisconnected
        expr: leasehold_supervisor_poll_age_seconds > 60
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} reaches no controller of pool {{ $labels.pool }}, so it does not scale."
