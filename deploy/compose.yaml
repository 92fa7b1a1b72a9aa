# Servers for your config and data, with TLS. docs/guides/fleet.md describes the variables.
#
#   export COMPOSE_FILE=/path/to/deploy/compose.yaml CONFIG=train.yaml DATA=/data/pets
#   docker compose up --wait
#   docker compose run --rm trainer python my_train.py
name: batchserver

x-build: &build {context: .., dockerfile: deploy/Dockerfile}

x-container: &container
  user: ${RUN_AS:-10001:10001}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  working_dir: /project

x-mounts:
  # The folder in which Compose is run holds the config and the modules that it names.
  - &project {type: bind, source: "${PWD:-.}", target: /project, read_only: true}
  # The data keeps its path, so one config works inside and outside the containers.
  - &data
    type: bind
    source: ${DATA:-/dev/null}
    target: ${DATA:-/no-data}
    read_only: true
    bind: {create_host_path: false}

x-server: &server
  <<: *container
  image: ${IMAGE:-batchserver:0.3.0}
  env_file: [{path: "${PWD:-.}/batchserver.env", required: false}]
  environment:
    BATCHSERVER_CREDENTIALS: /credentials
    IMAGENET_ROOT: ${DATA:-}

services:
  # It runs once before the servers, so a mistake in the config ends `up` instead of restarting them for ever.
  setup:
    <<: *server
    build: {<<: *build, args: {EXTRA: "${EXTRA:-server}"}}
    entrypoint:
      - sh
      - -ec
      - |
        batchserver credentials /credentials > /dev/null
        install -m 600 /credentials/ca.crt /credentials/token /trainer-credentials
        # Unlike a server, `check` would accept generated images in place of the presets' missing data.
        [ "$$2" = true ] || export IMAGENET_ROOT="$${IMAGENET_ROOT:-/set DATA or GENERATED_IMAGES=true}"
        exec batchserver check --config "$$1"
      - setup
    command: ["${CONFIG:-imagenet_pyramid.yaml}", "${GENERATED_IMAGES:-false}"]
    volumes:
      - *project
      - *data
      - cache:/cache
      - ${BATCHSERVER_CREDENTIALS:-credentials}:/credentials
      - trainer-credentials:/trainer-credentials

  server:
    <<: *server
    command:
      - --config=${CONFIG:-imagenet_pyramid.yaml}
      - --host=0.0.0.0
      - --port=50051
      - --workers=${WORKERS:-2}
      - server.status_port=8080
      - server.generated_images=${GENERATED_IMAGES:-false}
    volumes:
      - *project
      - *data
      - cache:/cache
      - ${BATCHSERVER_CREDENTIALS:-credentials}:/credentials:ro
    # By default, each replica gets free ports on loopback: docker compose port --index 1 server 8080
    ports: ["${PUBLISH:-127.0.0.1:}:50051", "127.0.0.1::8080"]
    deploy:
      replicas: ${SERVERS:-2}
    restart: unless-stopped
    stop_grace_period: 30s
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      # The probe stays inside the container and sends no secret, so it need not verify the certificate.
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, ssl
          status = http.client.HTTPSConnection("127.0.0.1:8080", context=ssl._create_unverified_context())
          status.request("GET", "/readyz")
          exit(status.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 6h  # for indexing

  trainer:
    <<: *container
    profiles: [trainer]
    image: ${TRAINER_IMAGE:-batchserver-trainer:0.3.0}
    build: {<<: *build, args: {EXTRA: torch}}
    entrypoint: []
    command: [python, /app/examples/train.py, --server=server:50051, "--steps=${STEPS:-200}"]
    environment:
      BATCHSERVER_CREDENTIALS: /credentials
      BATCHSERVER_SERVERS: server:50051  # The name resolves to every replica.
    volumes:
      - *project
      - trainer-credentials:/credentials:ro
      - checkpoints:/checkpoints
    shm_size: 2gb  # NCCL needs more than the default 64 MB.
    depends_on:
      server: {condition: service_healthy}

volumes:
  cache:
  checkpoints:
  credentials:
  trainer-credentials:  # These lack the servers' key.
