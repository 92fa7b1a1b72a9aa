"""The supervisor's HTTP port: Prometheus metrics, probes and the status page."""
