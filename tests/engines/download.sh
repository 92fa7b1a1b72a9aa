#!/bin/bash
# Downloads everything that the sandboxes need into a folder. Parts that are already there are kept.
#
#   root/       Debian with Docker, containerd, Slurm and Prometheus
#   conda/      Kubernetes, etcd, CoreDNS, Helm and Compose, from conda-forge
#   base.tar    Debian with Python. It stands in for python:3.12-slim, so that no image registry is needed.
#   wheels/     the packages of the images, which are built without a network
set -euo pipefail
locks=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../deploy/locks")
cd "${1:?give the cache folder}"

# debian TARGET PACKAGES [OPTION...]
# The packages' install scripts see none of the machine's processes or devices, and their mounts end with them.
debian() {
    [[ -e $1 ]] && return
    rm -rf --one-file-system "part.$1"
    unshare --mount --pid --uts --ipc --propagation private --kill-child --mount-proc \
        mmdebstrap --quiet --mode=root --skip=chroot/mount/dev,chroot/mount/sys --variant=apt \
        --include="$2" "${@:3}" bookworm "part.$1"
    mv "part.$1" "$1"
}

debian root "docker.io containerd runc containernetworking-plugins iptables iproute2 mount procps curl ca-certificates \
    python3-venv python-is-python3 busybox-static tini slurmctld slurmd slurm-client munge prometheus"

# shellcheck disable=SC2016
debian base.tar "python3-venv python-is-python3 fonts-dejavu-core" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' --customize-hook=': > "$1/etc/apt/sources.list"'

if [[ ! -x conda/bin/helm ]]; then
    rm -rf conda
    micromamba create --yes --quiet --prefix "$PWD/conda" --override-channels --channel conda-forge \
        kubernetes-{server,node,client}=1.31 kubernetes-helm etcd docker-compose coredns
fi

wheels() { python3 -m pip download --quiet --dest wheels --only-binary :all: "$@"; }
if ! cat "$locks"/*.txt | cmp --silent - wheels/locks; then
    for lock in "$locks"/*.txt; do
        wheels --python-version 3.11 --require-hashes --no-deps --requirement "$lock"
    done
    # This is the CPU build only where pip is configured to find one. The CUDA build works too, but is far larger.
    compgen -G "wheels/torch-*" > /dev/null || wheels --python-version 3.11 torch==2.13.0
    cat "$locks"/*.txt > wheels/locks
fi
