# Runs examples/train.py against the release `batchserver`. A training job of your own needs the commented parts.
apiVersion: batch/v1
kind: Job
metadata: {name: trainer}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {batchserver-client: "true"}  # The network policy admits pods with this label.
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: batchserver-trainer:0.3.0
          command: [python, examples/train.py]
          args: ["--server=batchserver:50051", --steps=100]  # The release's name resolves to all of its servers.
          env:
            - {name: BATCHSERVER_CREDENTIALS, value: /credentials}  # The loader reads its credentials here.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /credentials, readOnly: true}
      volumes:
        # A trainer needs these two files. It should not have the servers' key.
        - name: credentials
          secret:
            secretName: batchserver-credentials
            items: [{key: ca.crt, path: ca.crt}, {key: token, path: token}]
