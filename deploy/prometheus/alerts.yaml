# Rules to start from. They expect the coordinator's `http` address in a scrape job named `rowferry`.
groups:
  - name: rowferry
    rules:
      - alert: RowferryDown
        expr: up{job="rowferry"} == 0 or absent(up{job="rowferry"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The coordinator gives no metrics. See `systemctl status rowferry-coordinator`.

      - alert: RowferryJobFailed
        expr: rowferry_job_failed == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job_name }} failed, or could not start. See `rowferry jobs show {{ $labels.job_name }}`."

      - alert: RowferryJobPartial
        expr: rowferry_job_partial == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} last ran without some of its agents."

      # This suits jobs that run at least daily. Leave others out by `job_name`.
      - alert: RowferryJobStale
        expr: time() - rowferry_job_last_success_timestamp_seconds > 26 * 3600
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} has not succeeded for 26 hours."

      - alert: RowferryBacklog
        expr: rowferry_job_backlog_batches > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Rows of {{ $labels.job_name }} wait for a load. See `rowferry positions {{ $labels.job_name }}`."

      - alert: RowferryRowsRejected
        expr: >-
          increase(rowferry_rows_total{fate="rejected"}[1h]) > 0
          or (rowferry_rows_total{fate="rejected"} > 0 unless rowferry_rows_total offset 1h)
        labels: { severity: warning }
        annotations:
          summary: "Step {{ $labels.step }} of {{ $labels.job_name }} has kept bad rows aside. See `rowferry runs rejects`."

      # Only a job with `fresh_within` has late sites.
      - alert: RowferrySiteLate
        expr: rowferry_site_late == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.agent }} is late in {{ $labels.job_name }}. See `rowferry status --agent {{ $labels.agent }}`."

      # This suits jobs that run at least daily, and finds a site that is left out of every run.
      - alert: RowferrySiteStale
        expr: rowferry_site_lag_seconds > 26 * 3600
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.agent }} has not been up to date in {{ $labels.job_name }} for 26 hours."

      # If the whole job fails, its own alert is enough.
      - alert: RowferrySiteFailing
        expr: rowferry_site_failing == 1 unless on (job_name) rowferry_job_failed == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.agent }} fails in {{ $labels.job_name }}. See `rowferry status --agent {{ $labels.agent }}`."

      - alert: RowferrySiteStopped
        expr: rowferry_site_stopped == 1 unless on (job_name) rowferry_job_failed == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.agent }} needs a reset in {{ $labels.job_name }}. See `rowferry status --agent {{ $labels.agent }}`."

      - alert: RowferryAgentOffline
        expr: rowferry_agent_online == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.agent }} has been offline for 15 minutes."

      # With the default lifetime, an agent that is online always has about 20 days left.
      - alert: RowferryCertificateExpiring
        expr: rowferry_agent_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.agent }} has less than a week left. After that it needs a new invite."
