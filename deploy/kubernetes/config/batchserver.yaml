server:
  host: 0.0.0.0
  port: 50051
  status_port: 8080
  log_format: json
  index_dir: /index
datasets:
  train:
    source:
      type: image_folder
      root: /data/train
      snapshot: "${SNAPSHOT:-auto}"  # pinned in servers/kustomization.yaml
    pipeline:
      type: pyramid_flow
      resolution: 256
      num_stages: 4
