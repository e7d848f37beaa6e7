# Prometheus alert rules for `shardscore worker --metrics`.
#
# Each supervisor reports the same gauges for its store, so the rules take the largest among the
# targets of a scrape job. Give each store a scrape job of its own.
groups:
  - name: shardscore
    rules:
      - alert: ShardscoreSupervisorsGone
        expr: absent(shardscore_broker_up)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No supervisor answers, so no job advances and no schedule fires.

      - alert: ShardscoreBrokerDown
        expr: shardscore_broker_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis. Its log says why."

      - alert: ShardscoreStoreDown
        expr: max by (job) (shardscore_broker_up) == 1 unless on (job) shardscore_backlog_steps
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No supervisor has been able to list the store's jobs. Their logs say why.

      - alert: ShardscoreWorkWithoutWorkers
        expr: max by (job) (shardscore_backlog_steps) > 0 and max by (job) (shardscore_workers) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Jobs are waiting, and no worker is alive.

      - alert: ShardscoreBacklogIsLong
        expr: max by (job) (shardscore_backlog_seconds) / (max by (job) (shardscore_workers) > 0) > 3600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The live workers need {{ $value | humanizeDuration }} for the backlog.

      - alert: ShardscoreStepsAreRetried
        expr: >-
          sum by (job) (increase(shardscore_step_retries_total[15m]))
          > 5 + 0.1 * sum by (job) (increase(shardscore_step_seconds_count[15m]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: More than a tenth of the steps fail or lose their worker.

      - alert: ShardscoreRowsAreRejected
        expr: >-
          sum by (job) (increase(shardscore_rows_rejected_total[30m]))
          > 0.05 * sum by (job) (increase(shardscore_rows_scored_total[30m]))
        labels: { severity: warning }
        annotations:
          summary: Many rows are being rejected. Each job's rejected.parquet gives the reasons.

      - alert: ShardscoreScheduleFailed
        expr: max by (job, schedule) (shardscore_schedule_last_run_failed) == 1
        labels: { severity: warning }
        annotations:
          summary: The last run of {{ $labels.schedule }} failed, or failed a gate.

      # 26 hours suits a daily schedule. Copy this rule for schedules with other periods.
      - alert: ShardscoreScheduleIsStale
        expr: >-
          time() - max by (job, schedule) (shardscore_schedule_last_success_timestamp_seconds)
          > 26 * 3600
          unless on (job, schedule) shardscore_schedule_paused == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.schedule }} has had no good run for {{ $value | humanizeDuration }}."
