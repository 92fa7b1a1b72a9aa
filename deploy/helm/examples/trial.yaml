# Values for a trial on one small node: one server, and generated images unless you give your own config.
config: |
  server:
    generated_images: true
  datasets:
    train:
      source: {type: image_folder, root: ""}
      pipeline: {type: pyramid_flow, resolution: 256, num_stages: 4}
index:
  size: 1Gi
  accessMode: ReadWriteOnce
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: 1, memory: 1Gi}
prepare:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: 1, memory: 2Gi}
servers:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
autoscaling:
  enabled: false
