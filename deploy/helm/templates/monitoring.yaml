{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (dict) $monitoring.labels (include "batchserver.labels" . | fromYaml) }}
{{- $secret := include "batchserver.credentialsSecret" . | quote }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  # The label `job` of each series is then the release's name.
  jobLabel: app.kubernetes.io/instance
  selector:
    matchLabels:
      {{- include "batchserver.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: status
      path: /metrics
      scheme: https
      interval: 15s
      authorization:
        credentials: {name: {{ $secret }}, key: token}
      tlsConfig:
        serverName: batchserver
        ca:
          secret: {name: {{ $secret }}, key: ca.crt}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  {{- $series := printf "namespace=%q, job=%q" .Release.Namespace .Release.Name }}
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"batchserver\"" $series | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  batchserver.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
