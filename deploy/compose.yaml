# export BATCHSERVER_TOKEN=$(openssl rand -hex 32)
# export IMAGENET_ROOT=/data/imagenet/train  # or GENERATED_IMAGES=true
# docker compose -f deploy/compose.yaml up --build --scale server=3
name: batchserver

x-common: &common
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *common
    command:
      - --config=imagenet_pyramid.yaml
      - --host=0.0.0.0
      - --workers=${WORKERS:-2}
      - server.status_port=8080
      - server.generated_images=${GENERATED_IMAGES:-false}
    environment:
      BATCHSERVER_TOKEN: ${BATCHSERVER_TOKEN:?set it to the output of openssl rand -hex 32}
      # Set IMAGENET_ROOT on the host, or GENERATED_IMAGES=true to try it on generated sample images.
      IMAGENET_ROOT: ${IMAGENET_ROOT:+/data}
    volumes:
      - ${IMAGENET_ROOT:-no-data}:/data:ro
      - cache:/cache
    # The status page, on a free port for each replica: docker compose port --index 1 server 8080
    ports: ["127.0.0.1::8080"]
    deploy: {replicas: 2}
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1:8080'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 6h  # the first indexing

  trainer:
    <<: *common
    # The name `server` resolves to every replica.
    entrypoint: [python, examples/train.py]
    command: [--server=server:50051, "--steps=${STEPS:-200}", --checkpoint=/checkpoints]
    environment:
      BATCHSERVER_TOKEN: ${BATCHSERVER_TOKEN}
    volumes: ["checkpoints:/checkpoints"]
    shm_size: 2gb  # NCCL needs more than the default 64 MB
    depends_on:
      server: {condition: service_healthy}

volumes:
  cache:
  checkpoints:
  no-data:
