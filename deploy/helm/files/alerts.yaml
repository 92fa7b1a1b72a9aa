# Prometheus alerting rules. They work as they are for a scrape job named batchserver.
# The chart replaces that selector with the release's namespace and name.
groups:
  - name: batchserver
    rules:
      - alert: BatchserverNoReadyServer
        expr: absent(batchserver_ready{job="batchserver"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server is ready, so trainers get no batches.
      - alert: BatchserverServerNotReady
        expr: batchserver_ready{job="batchserver"} == 0 or up{job="batchserver"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready or cannot be scraped. Its log says why."
      - alert: BatchserverWorkersRestarting
        expr: increase(batchserver_worker_restarts_total{job="batchserver"}[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.instance }} keep dying or hanging. Its log names the records."
      - alert: BatchserverBadRecords
        expr: >-
          sum by (namespace, job, dataset) (rate(batchserver_bad_records_total{job="batchserver"}[15m]))
          / sum by (namespace, job, dataset) (rate(batchserver_samples_total{job="batchserver"}[15m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the samples of {{ $labels.dataset }} replace bad records. Run `batchserver check --all`."
      - alert: BatchserverSaturated
        expr: >-
          sum by (namespace, job) (rate(batchserver_cpu_seconds_total{job="batchserver"}[5m]))
          / sum by (namespace, job) (batchserver_workers{job="batchserver"}) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The workers are over 90% busy, so trainers may be waiting for data. Add servers.
      - alert: BatchserverClientsRefused
        expr: >-
          sum by (namespace, job)
          (rate(batchserver_refused_requests_total{job="batchserver", code="unauthenticated"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A client keeps sending a wrong token, or none.
