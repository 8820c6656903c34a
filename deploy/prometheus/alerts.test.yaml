# For `promtool test rules`. Each case has something that must fire, and something that must not.
rule_files: [alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - { series: 'up{job="rowferry"}', values: 1 0 1 0 0 stale }
    promql_expr_test:
      - { expr: &firing 'count by (alertname, job_name, agent) (ALERTS{alertstate="firing"})', eval_time: 5m, exp_samples: [] }
      - { expr: *firing, eval_time: 20m, exp_samples: &down [{ labels: '{alertname="RowferryDown"}', value: 1 }] }
      - { expr: *firing, eval_time: 1h, exp_samples: *down }

  - interval: 5m
    input_series:
      - { series: 'up{job="rowferry"}', values: 1+0x24 }
      - { series: 'rowferry_job_failed{job_name="broken"}', values: 1+0x24 }
      - { series: 'rowferry_job_failed{job_name="mended"}', values: 1+0x22 0 0 }
      - { series: 'rowferry_job_partial{job_name="short"}', values: 1+0x24 }
      - { series: 'rowferry_job_partial{job_name="short-of-late"}', values: 0+0x20 1+0x3 }
      - { series: 'rowferry_job_last_success_timestamp_seconds{job_name="stale"}', values: -90000+0x24 }
      - { series: 'rowferry_job_last_success_timestamp_seconds{job_name="daily"}', values: -79200+0x24 }
      - { series: 'rowferry_job_backlog_batches{job_name="stuck"}', values: 1+1x24 }
      - { series: 'rowferry_job_backlog_batches{job_name="busy"}', values: 1+0x19 0 1+0x3 }
      - { series: 'rowferry_rows_total{job_name="more-rejects",fate="rejected"}', values: 1+0x20 2+0x3 }
      - { series: 'rowferry_rows_total{job_name="first-rejects",fate="rejected"}', values: _x21 2+0x3 }
      - { series: 'rowferry_rows_total{job_name="old-rejects",fate="rejected"}', values: 5+0x24 }
      - { series: 'rowferry_rows_total{job_name="clean",fate="written"}', values: 0+100x24 }
      - { series: 'rowferry_site_late{job_name="sales",agent="late"}', values: 1+0x24 }
      - { series: 'rowferry_site_late{job_name="sales",agent="caught-up"}', values: 1+0x22 0 0 }
      - { series: 'rowferry_site_lag_seconds{job_name="sales",agent="stale"}', values: 100000+0x24 }
      - { series: 'rowferry_site_lag_seconds{job_name="sales",agent="daily"}', values: 86000+0x24 }
      - { series: 'rowferry_site_failing{job_name="sales",agent="failing"}', values: 1+0x24 }
      - { series: 'rowferry_site_failing{job_name="broken",agent="held-up"}', values: 1+0x24 }
      - { series: 'rowferry_site_stopped{job_name="sales",agent="restored"}', values: 0+0x23 1 }
      - { series: 'rowferry_site_stopped{job_name="sales",agent="reset"}', values: 1+0x23 0 }
      - { series: 'rowferry_agent_online{agent="gone"}', values: 0+0x24 }
      - { series: 'rowferry_agent_online{agent="restarting"}', values: 1+0x22 0 0 }
      - { series: 'rowferry_agent_certificate_expiry_timestamp_seconds{agent="expiring"}', values: 500000+0x24 }
      - { series: 'rowferry_agent_certificate_expiry_timestamp_seconds{agent="renewed"}', values: 1800000+0x24 }
    promql_expr_test:
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - { labels: '{alertname="RowferryJobFailed",job_name="broken"}', value: 1 }
          - { labels: '{alertname="RowferryJobPartial",job_name="short"}', value: 1 }
          - { labels: '{alertname="RowferryJobStale",job_name="stale"}', value: 1 }
          - { labels: '{alertname="RowferryBacklog",job_name="stuck"}', value: 1 }
          - { labels: '{alertname="RowferryRowsRejected",job_name="more-rejects"}', value: 1 }
          - { labels: '{alertname="RowferryRowsRejected",job_name="first-rejects"}', value: 1 }
          - { labels: '{alertname="RowferrySiteLate",job_name="sales",agent="late"}', value: 1 }
          - { labels: '{alertname="RowferrySiteStale",job_name="sales",agent="stale"}', value: 1 }
          - { labels: '{alertname="RowferrySiteFailing",job_name="sales",agent="failing"}', value: 1 }
          - { labels: '{alertname="RowferrySiteStopped",job_name="sales",agent="restored"}', value: 1 }
          - { labels: '{alertname="RowferryAgentOffline",agent="gone"}', value: 1 }
          - { labels: '{alertname="RowferryCertificateExpiring",agent="expiring"}', value: 1 }
