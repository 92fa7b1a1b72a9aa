#!/usr/bin/env bash
# Writes batchproto/batch_pb2.py and .pyi from batch.proto, into the folder given or in place.
# The compiler is old on purpose: its output loads on every protobuf from 4.21, so trainers keep their own.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
out=${1:-protos}

if [[ ! -e .tools/protoc/installed ]]; then
    python3 -m venv .tools/protoc
    .tools/protoc/bin/pip install --quiet grpcio-tools==1.49.1 "setuptools<80"
    touch .tools/protoc/installed
fi
.tools/protoc/bin/python -W ignore -m grpc_tools.protoc \
    -Ibatchproto=protos --python_out="$out" --pyi_out="$out" protos/batch.proto
