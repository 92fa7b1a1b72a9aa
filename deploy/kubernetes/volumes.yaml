# Applied once, and outside the kustomizations, so that `kubectl delete -k` never takes the data with it.
# The images come from a claim of your own, named batchserver-data.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: batchserver-index}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: train-checkpoints}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
