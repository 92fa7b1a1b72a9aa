apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: batchserver}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: batchserver}
  minReplicas: 2
  maxReplicas: 32
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 0
      policies:
        - {type: Percent, value: 100, periodSeconds: 60}
    # Servers idle while the trainer validates. After 30 minutes of that, all of them are still there.
    scaleDown:
      stabilizationWindowSeconds: 2700
      policies:
        - {type: Percent, value: 25, periodSeconds: 300}
