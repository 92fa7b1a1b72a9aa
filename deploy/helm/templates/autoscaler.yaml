{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ quote $.Release.Name }}
  labels:
    {{- include "batchserver.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ quote $.Release.Name }}}
  minReplicas: {{ int $.Values.servers.replicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .cpuPercent }}}
    {{- with .sentBytesPerSecond }}
    - type: Pods
      pods:
        metric: {name: batchserver_sent_bytes_per_second}
        target: {type: AverageValue, averageValue: {{ toJson . }}}
    {{- end }}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 0
      policies:
        - {type: Percent, value: 100, periodSeconds: 60}
    scaleDown:
      stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
      policies:
        - {type: Percent, value: 25, periodSeconds: 300}
{{- end }}
{{- end }}
