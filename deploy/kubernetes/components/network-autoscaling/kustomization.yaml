# A server whose link is full has idle cores, so CPU alone would never add another.
# This needs a custom metrics adapter: see docs/reference/server.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: HorizontalPodAutoscaler, name: batchserver}
    patch: |
      - op: add
        path: /spec/metrics/-
        value:
          type: Pods
          pods:
            metric: {name: batchserver_sent_bytes_per_second}
            target: {type: AverageValue, averageValue: 750M}  # 60% of 10 Gbit/s; use one pod's share of a link
