# From the repository's root: docker build -f deploy/Dockerfile -t batchserver:0.3.0 .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# First, or pip would choose the build of torch that brings gigabytes of CUDA libraries.
RUN python -m venv /opt/venv && pip install --index-url https://download.pytorch.org/whl/cpu torch
WORKDIR /source
COPY pyproject.toml README.md ./
COPY client client
COPY protos protos
COPY server server
# `models` adds tokenizers, VAEs and text encoders, and `video` adds PyAV.
ARG EXTRA=server
RUN pip install ".[${EXTRA}]"

FROM ${BASE}
# The font is for `batchserver preview`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-dejavu-core \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home batchserver \
    && install -d -o 10001 -g 10001 /cache /checkpoints
COPY --from=build /opt/venv /opt/venv
WORKDIR /app
COPY examples/train.py examples/
# Kernels are compiled for the CPU that runs them, so their cache is writable rather than built in.
ENV PATH=/opt/venv/bin:$PATH XDG_CACHE_HOME=/cache NUMBA_CACHE_DIR=/cache/numba PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 50051 8080
ENTRYPOINT ["batchserver"]
CMD ["--help"]
