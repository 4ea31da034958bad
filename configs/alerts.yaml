# Alert rules for Prometheus. They expect the scrape job to be called streamgrid.
groups:
  - name: streamgrid
    rules:
      - alert: StreamgridDaemonUnreachable
        expr: up{job="streamgrid"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: StreamgridDaemonUnhealthy
        expr: streamgrid_daemon_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} is unhealthy; its /health says why"}
      - alert: StreamgridWorkerDown
        expr: streamgrid_worker_state{state="down"} == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "worker {{ $labels.worker }} is down"}
      - alert: StreamgridJobFailed
        expr: streamgrid_job_state{state="failed"} == 1
        labels: {severity: critical}
        annotations: {summary: "the latest job of {{ $labels.pipeline }} failed"}
      - alert: StreamgridJobWaiting
        expr: streamgrid_job_waiting == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pipeline }} is waiting; `streamgrid why` says for what"}
      - alert: StreamgridJobRestarting
        expr: increase(streamgrid_job_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pipeline }} keeps restarting; see `streamgrid logs`"}
      - alert: StreamgridJobNotSaved
        expr: streamgrid_job_checkpoints_held_up == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pipeline }} is not being saved"}
      - alert: StreamgridStreamBroken
        expr: streamgrid_job_unconnected_streams > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "a stream of {{ $labels.pipeline }} has no connection"}
      # A bulk copy of unknown length has a lag too, which only says that its link is the limit.
      - alert: StreamgridStreamBehind
        expr: streamgrid_task_lag_seconds{never_ends="true"} > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.task }} of {{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind;
            see `streamgrid why`
      - alert: StreamgridStreamDropping
        expr: increase(streamgrid_task_dropped_bytes_total[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} of {{ $labels.pipeline }} keeps dropping data for max_lag"
      - alert: StreamgridBudgetNearlyUsed
        expr: >
          sum without (direction) (streamgrid_worker_traffic_bytes_total)
          > 0.9 * streamgrid_worker_budget_bytes
        labels: {severity: warning}
        annotations: {summary: "worker {{ $labels.worker }} has used 90% of its monthly budget"}
