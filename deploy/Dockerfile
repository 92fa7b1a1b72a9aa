# From the repository's root:
#
#   docker build -f deploy/Dockerfile -t batchserver:0.3.0 .
#
# `--build-arg EXTRA=video,hub` adds any of hub, models, photos, torch and video. `models` includes torch.
# The example trainer needs EXTRA=torch.
ARG BASE=python:3.12-slim

FROM ${BASE} AS dependencies
# The font is for `batchserver preview`. Compose runs the image as the user who owns the data, so the
# folders for its volumes are writable by any user.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-dejavu-core \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home batchserver \
    && install -d -m 1777 /cache /checkpoints /credentials /trainer-credentials \
    && python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# deploy/locks/refresh.sh writes these files.
COPY deploy/locks/*.txt /opt/locks/
RUN pip install --require-hashes --no-deps --only-binary :all: -r /opt/locks/server.txt
ARG EXTRA=server
# pip's arguments for torch. Without the index, pip would choose a build with gigabytes of CUDA libraries.
ARG TORCH="torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"
RUN set -e; for extra in $(echo "$EXTRA" | tr , ' '); do \
        case $extra in \
            hub | models | photos | video) \
                pip install --require-hashes --no-deps --only-binary :all: -r "/opt/locks/$extra.txt" ;; \
            server | torch) ;; \
            *) echo "EXTRA has '$extra'; choose from hub, models, photos, torch and video" >&2; exit 1 ;; \
        esac; \
    done; \
    case $EXTRA in *models* | *torch*) pip install $TORCH ;; esac

FROM dependencies AS project
RUN pip install --require-hashes --no-deps -r /opt/locks/build.txt
WORKDIR /source
COPY pyproject.toml README.md ./
COPY client client
COPY protos protos
COPY server server
RUN pip install --no-deps --no-build-isolation --root /installed .
COPY tests/support/compile_kernels.py ./
RUN PYTHONPATH=$(echo /installed/opt/venv/lib/*/site-packages) python compile_kernels.py

FROM dependencies
COPY --from=project /installed /
WORKDIR /app
COPY examples/train.py examples/
# The image has kernels for the CPU that built it. On another kind, they are compiled again into /cache.
ENV XDG_CACHE_HOME=/cache NUMBA_CACHE_DIR=/cache/numba PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 50051 8080
ENTRYPOINT ["batchserver"]
