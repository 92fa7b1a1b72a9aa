apiVersion: batch/v1
kind: Job
metadata: {name: batchserver-scan}
spec:
  completionMode: Indexed
  completions: 4  # the n of --part i/n
  parallelism: 4
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: batchserver
          args: [index, --config=/config/batchserver.yaml, --part=$(JOB_COMPLETION_INDEX)/4]
          resources:
            requests: {cpu: "2", memory: 2Gi}
---
# Joins the parts and prints the fingerprint. Resume it when the scan is complete.
apiVersion: batch/v1
kind: Job
metadata: {name: batchserver-join}
spec:
  suspend: true
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: batchserver
          args: [index, --config=/config/batchserver.yaml]
          resources:
            requests: {cpu: "1", memory: 2Gi}
