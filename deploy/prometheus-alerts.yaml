# Alerting rules for puna. List this file under `rule_files`, and name the scrape job `puna`.
groups:
  - name: puna
    rules:
      - alert: PunaDown
        expr: up{job="puna"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}. Check the server, and the key's metrics scope.
      - alert: PunaWorkerCrashed
        # The second term matches a series that starts above zero, which increase() does not count.
        expr: >-
          increase(puna_worker_crashes_total[10m]) > 0
          or (puna_worker_crashes_total > 0 unless last_over_time(puna_worker_crashes_total[1h] offset 10m))
        labels: {severity: warning}
        annotations:
          summary: A worker for {{ $labels.model }} exited unexpectedly. The server's log has the cause.
      - alert: PunaServerErrors
        expr: >-
          sum by (instance, model) (rate(puna_http_requests_total{status=~"5..", route!~"/health|/metrics|/api/stats|/api/ps"}[5m]))
          / sum by (instance, model) (rate(puna_http_requests_total{route!~"/health|/metrics|/api/stats|/api/ps"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail with a 5xx status. See `cause` in the log."
      - alert: PunaOverloaded
        expr: rate(puna_http_failures_total{cause=~"busy|out_of_memory"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are rejected with the cause {{ $labels.cause }}. Add capacity, or reduce the load.
      - alert: PunaQueueTimeHigh
        expr: histogram_quantile(0.95, rate(puna_queue_seconds_bucket[10m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The 95th percentile of queue time for {{ $labels.model }} is {{ $value | humanizeDuration }}.
      - alert: PunaEngineStalled
        expr: min_over_time(puna_running[5m]) > 0 and increase(puna_steps_total[5m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has running requests, but has completed no step for 10 minutes."
      - alert: PunaFrequentPreemptions
        expr: increase(puna_preemptions_total[10m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache of {{ $labels.model }} is too small for its load. Add memory, or lower PUNA_NUM_PARALLEL.
      - alert: PunaAuthenticationFailures
        expr: rate(puna_http_failures_total{cause="invalid_api_key"}[5m]) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Clients keep sending a missing or wrong API key. See `client` in the log.
