# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy fleet raises nothing
    interval: 1m
    input_series:
      - { series: 'shardscore_broker_up{job="a"}', values: 1x60 }
      - { series: 'shardscore_workers{job="a"}', values: 4x60 }
      - { series: 'shardscore_backlog_steps{job="a"}', values: 100x60 }
      - { series: 'shardscore_backlog_seconds{job="a"}', values: 4000x60 }
      - { series: 'shardscore_step_retries_total{job="a"}', values: 0+1x60 }
      - { series: 'shardscore_step_seconds_count{job="a",action="score"}', values: 0+100x60 }
      - { series: 'shardscore_rows_scored_total{job="a"}', values: 0+1000x60 }
      - { series: 'shardscore_rows_rejected_total{job="a"}', values: 0+1x60 }
      - { series: 'shardscore_schedule_last_run_failed{job="a",schedule="s"}', values: 0x60 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 50m, exp_samples: [] }

  - name: each trouble raises its alert
    interval: 5m
    input_series:
      - { series: 'shardscore_broker_up{job="no-redis"}', values: 0x400 }
      - { series: 'shardscore_broker_up{job="no-store"}', values: 1x400 }
      - { series: 'shardscore_workers{job="empty"}', values: 0x400 }
      - { series: 'shardscore_backlog_steps{job="empty"}', values: 9000x400 }
      - { series: 'shardscore_backlog_seconds{job="empty"}', values: 9000x400 }
      - { series: 'shardscore_workers{job="slow"}', values: 2x400 }
      - { series: 'shardscore_backlog_seconds{job="slow"}', values: 9000x400 }
      - { series: 'shardscore_step_retries_total{job="flaky"}', values: 0+50x400 }
      - { series: 'shardscore_step_seconds_count{job="flaky",action="score"}', values: 0+100x400 }
      - { series: 'shardscore_rows_scored_total{job="dirty"}', values: 0+100x400 }
      - { series: 'shardscore_rows_rejected_total{job="dirty"}', values: 0+10x400 }
      - { series: 'shardscore_schedule_last_run_failed{job="bad",schedule="s"}', values: 1x400 }
      - series: 'shardscore_schedule_last_success_timestamp_seconds{job="stale",schedule="s"}'
        values: 0x400
      - series: 'shardscore_schedule_last_success_timestamp_seconds{job="paused",schedule="s"}'
        values: 0x400
      - { series: 'shardscore_schedule_paused{job="paused",schedule="s"}', values: 1x400 }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 27h
        exp_samples:
          - { labels: '{alertname="ShardscoreBrokerDown",job="no-redis"}', value: 1 }
          - { labels: '{alertname="ShardscoreStoreDown",job="no-store"}', value: 1 }
          - { labels: '{alertname="ShardscoreWorkWithoutWorkers",job="empty"}', value: 1 }
          - { labels: '{alertname="ShardscoreBacklogIsLong",job="slow"}', value: 1 }
          - { labels: '{alertname="ShardscoreStepsAreRetried",job="flaky"}', value: 1 }
          - { labels: '{alertname="ShardscoreRowsAreRejected",job="dirty"}', value: 1 }
          - { labels: '{alertname="ShardscoreScheduleFailed",job="bad"}', value: 1 }
          - { labels: '{alertname="ShardscoreScheduleIsStale",job="stale"}', value: 1 }

  - name: silence is an alert too
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="ShardscoreSupervisorsGone"}', value: 1 }
