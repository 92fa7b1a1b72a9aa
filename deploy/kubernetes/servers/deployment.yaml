# The image and the volumes come from ../config. The autoscaler owns `replicas`.
apiVersion: apps/v1
kind: Deployment
metadata: {name: batchserver}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: batchserver}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  minReadySeconds: 10  # clients find a new server before an old one goes
  progressDeadlineSeconds: 21600  # a first indexing
  template:
    metadata:
      labels: {app.kubernetes.io/name: batchserver}
    spec:
      terminationGracePeriodSeconds: 30  # above server.drain_seconds
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: batchserver}
      containers:
        - name: batchserver
          args: [--config=/config/batchserver.yaml, --workers=$(CORES)]
          envFrom:
            - configMapRef: {name: batchserver-snapshot}
          env:
            - {name: BATCHSERVER_TOKEN_FILE, value: /secrets/token}
            - name: CORES
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: status, containerPort: 8080}
          # No CPU limit: being throttled would delay the batch that a trainer is waiting for.
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {memory: 16Gi}
          # "liveness" is SERVING while the index is built, however long that takes; "" only once batches are.
          startupProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since the supervisor replaces a dead or stuck worker by itself.
          livenessProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 9
          volumeMounts:
            - {name: token, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: token, secret: {secretName: batchserver-token}}
