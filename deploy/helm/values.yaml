# Each value is described here. docs/guides/kubernetes.md shows the commands.

# Required. The text of your config: give it with `--set-file config=train.yaml`. The chart overrides host, port,
# status_port, workers, index_dir and log_format in its `server` section. Anyone who may read pods can read the
# config, so write secrets as ${NAME} and supply them through `envSecrets`.
config: ""

# Required. The image that you built from deploy/Dockerfile, such as registry.example.com/batchserver:0.3.0.
image: ""
# The names of Secrets with which to pull it.
imagePullSecrets: []

data:
  # An existing PersistentVolumeClaim with your data, mounted read-only. Leave it empty if the data is in a bucket.
  claim: ""
  # Where it is mounted. The paths in your config begin with this.
  mountPath: /data

# Environment variables of all pods, such as {AWS_REGION: eu-west-1}.
env: {}
# The names of Secrets whose keys become environment variables of all pods, such as AWS_ACCESS_KEY_ID.
envSecrets: []
# An existing ServiceAccount for all pods, if a bucket is opened by the pods' role.
serviceAccount: ""
# More volumes for all pods, as Kubernetes writes them: for example, for your own code or a disk for `cache.dir`.
volumes: []
volumeMounts: []

# The user of all pods. Kubernetes gives a new volume to `fsGroup`, but NFS and hostPath volumes ignore that.
# For those, set `runAsUser` to the folder's owner, or add a group that may write it to `supplementalGroups`.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

credentials:
  # An existing Secret with ca.crt, tls.crt, tls.key and token, as `batchserver credentials DIR` writes them.
  # If this is empty, the chart makes the Secret RELEASE-credentials, which is valid for ten years.
  secret: ""

index:
  # The index is kept in a bucket (`url`), or in an existing claim (`claim`). If both are empty, the chart makes
  # the claim RELEASE-index from the next three values, unless it exists already.
  url: ""
  claim: ""
  size: 10Gi
  # Empty means the cluster's default class.
  storageClass: ""
  # ReadWriteOnce works only if all pods run on one node.
  accessMode: ReadWriteMany
  # The number of pods that share the scan.
  parts: 1
  # A pod starts one scan process for each core of its CPU limit, so that limit is required.
  resources:
    limits: {cpu: 4, memory: 4Gi}
  nodeSelector: {}
  tolerations: []

prepare:
  # Runs `batchserver prepare` for the datasets that have a `prepared` key.
  enabled: false
  # An existing claim for the copy, mounted at /prepared. Leave it empty if `prepared` names a bucket.
  claim: ""
  # The number of pods that share the work.
  parts: 1
  # Another image for these pods, if the config has models that the servers' image cannot run.
  image: ""
  # Where models run. For `cuda`, also add nvidia.com/gpu to the limits.
  device: cpu
  # A pod starts one worker for each core of its CPU limit, so that limit is required.
  resources:
    limits: {cpu: 8, memory: 16Gi}
  nodeSelector: {}
  tolerations: []

servers:
  # The number of servers. With autoscaling, it is the least number.
  replicas: 2
  # A server starts one worker for each requested core. It has no CPU limit, because throttling would delay
  # the batch that a trainer is waiting for.
  resources:
    requests: {cpu: 8}
    limits: {memory: 16Gi}
  # How long a new server is ready before an old one stops. Trainers must find the new one first, so keep this
  # above the time for which the cluster caches DNS answers, which is 30 s by default.
  minReadySeconds: 45
  # Keep this above the config's server.drain_seconds.
  terminationGracePeriodSeconds: 30
  nodeSelector: {}
  tolerations: []

autoscaling:
  # This needs the cluster's metrics-server. Turning it on later restarts the count from one server.
  enabled: true
  maxReplicas: 32
  # The target, as a percentage of the requested cores.
  cpuPercent: 60
  # A server whose network link is full has idle cores, so CPU alone would never add another. To scale on
  # traffic too, give about 60% of one pod's share of a link, such as 750M for 10 Gbit/s. This needs a custom
  # metrics adapter that serves `sum by (namespace, pod) (rate(batchserver_sent_bytes_total[2m]))` under the
  # name batchserver_sent_bytes_per_second.
  sentBytesPerSecond: ""
  # How long servers are idle before some are removed. They idle whenever the trainer validates.
  scaleDownSeconds: 2700

networkPolicy:
  enabled: true
  # Who may ask for batches, and who may reach the status port. These are lists of NetworkPolicy peers.
  trainers:
    - podSelector:
        matchLabels: {batchserver-client: "true"}
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # A PodMonitor, and a PrometheusRule with the alerts of files/alerts.yaml. Both need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap with files/dashboard.json, which Grafana's sidecar finds by the label grafana_dashboard.
  dashboard: false
  # More labels for these three, such as the one by which your Prometheus selects them.
  labels: {}
