# Runs examples/train.py on two pods under torchrun. Its checkpoints go into a claim of your own, which is named
# train-checkpoints and allows ReadWriteMany.

# This Service gives rank 0 the name train-0.train.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2  # as --nnodes
  parallelism: 2
  backoffLimit: 20
  template:
    metadata:
      labels: {app.kubernetes.io/name: train, batchserver-client: "true"}
    spec:
      subdomain: train
      restartPolicy: OnFailure  # when one rank fails, all do, and go on from the last checkpoint
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: batchserver-trainer:0.3.0  # for GPUs, an image of your own
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=1  # the GPUs of a pod
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --master-port=29500
            - examples/train.py
            - --server=batchserver:50051
            - --steps=1000
            - --checkpoint=/checkpoints
          env:
            - {name: BATCHSERVER_CREDENTIALS, value: /credentials}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /credentials, readOnly: true}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: credentials
          secret:
            secretName: batchserver-credentials
            items: [{key: ca.crt, path: ca.crt}, {key: token, path: token}]
        - {name: checkpoints, persistentVolumeClaim: {claimName: train-checkpoints}}
        # NCCL needs more shared memory than a pod's 64 MB. What it uses counts as the container's memory.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
