#!/bin/bash
# A Debian node in which container engines and Slurm run without touching the machine.
#
#   sandbox.sh start CACHE STATE [SOURCE:TARGET ...]    runs until its standard input closes
#   sandbox.sh enter STATE COMMAND...                   runs a command in it
#
# CACHE is the folder of download.sh. It is only read, so several sandboxes can share it. STATE is a
# folder that takes everything that the sandbox writes; STATE/work is /work inside it. Each SOURCE folder is
# mounted read-only. `start` prints "ready" when commands can enter.
#
# The sandbox has its own network, mount, PID, UTS, IPC and cgroup namespaces. Its network has no link to the
# machine's, its cgroups are children of the caller's, and it cannot write to /sys or to any sysctl outside its
# own network. It protects the machine from accidents, and not from hostile code, since it runs as root.
set -euo pipefail

NODE_ADDRESS=10.99.0.1
# No namespace confines these capabilities.
WITHOUT_MACHINE_CAPABILITIES=(setpriv --bounding-set "-sys_boot,-sys_module,-sys_rawio,-sys_time,-syslog,-wake_alarm")

fail() {
    echo "sandbox.sh: $1" >&2
    exit 1
}

# Prints the caller's cgroup in each hierarchy, as a folder.
own_cgroups() {
    local controllers path mount
    while IFS=: read -r _ controllers path; do
        if [[ -n $controllers ]]; then
            mount=$(findmnt --noheadings --first-only --types cgroup --options "$controllers" --output TARGET)
        else
            mount=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET)
        fi || continue
        echo "$mount${path%/}"
    done < /proc/self/cgroup
}

join_cgroups() {
    local cgroup
    while read -r cgroup; do echo "$BASHPID" > "$cgroup/cgroup.procs"; done < "$state/cgroups"
}

remove_cgroups() {
    local cgroup
    while read -r cgroup; do
        # The kernel may need a moment to release a cgroup whose last process has just ended.
        for _ in {1..300}; do find "$cgroup" -depth -type d -delete 2> /dev/null && break || sleep 0.1; done
        [[ ! -e $cgroup ]] || echo "sandbox.sh: cannot remove $cgroup" >&2
    done < "$state/cgroups"
}

stop() {
    local job
    rm -f "$state/pid"
    # The only job is unshare, whose end takes the sandbox's first process with it, and so all the others.
    for job in $(jobs -pr); do kill -KILL "$job"; done
    wait
    remove_cgroups
}

start() {
    local cgroup
    [[ -e $state/lock || -z $(ls -A "$state") ]] || fail "$state must be empty, or an earlier sandbox's folder"
    exec 9> "$state/lock"
    flock --nonblock 9 || fail "another sandbox is using $state"
    # Only Docker's layers are kept from an earlier sandbox. No mount of a sandbox is visible from here.
    rm -rf --one-file-system "${state:?}"/{pid,changes,overlay,work,var/log,var/lib/{containerd,kubelet}}
    : > "$state/cgroups"
    trap stop EXIT
    for cgroup in $(own_cgroups); do
        mkdir "$cgroup/batchserver-sandbox-$$"
        echo "$cgroup/batchserver-sandbox-$$" >> "$state/cgroups"
        if [[ -e $cgroup/cpuset.cpus && ! -e $cgroup/cgroup.controllers ]]; then
            cp "$cgroup"/cpuset.{cpus,mems} "$cgroup/batchserver-sandbox-$$"  # A new cpuset has no CPUs.
        fi
    done
    (
        join_cgroups
        exec "${WITHOUT_MACHINE_CAPABILITIES[@]}" \
            unshare --net --mount --pid --uts --ipc --cgroup --propagation private --kill-child \
            bash "$0" boot "$cache" "$state" "$@"
    ) <&0 9>&- &
    wait $!
}

bind() {
    mkdir -p "$root$2"
    mount --bind -o "${3:-rw}" "$1" "$root$2"
}

mount_folders() {
    local folder
    mkdir -p "$state"/{root,changes,overlay}
    mount -t overlay -o "lowerdir=$cache/root,upperdir=$state/changes,workdir=$state/overlay" overlay "$root"
    # The engines make overlays of their own, which cannot be stored on an overlay.
    for folder in /var/lib/{docker,containerd,kubelet} /var/log /work; do
        mkdir -p "$state$folder"
        bind "$state$folder" "$folder"
    done
    mount -t tmpfs -o mode=755 tmpfs "$root/run"
    bind "$cache/conda" /opt/conda ro
    for folder in "$@"; do
        bind "${folder%:*}" "${folder##*:}" ro
    done
}

mount_devices() {
    local device
    mount -t tmpfs -o mode=755 tmpfs "$root/dev"
    for device in null zero full random urandom tty; do cp -a "/dev/$device" "$root/dev"; done
    mkdir "$root"/dev/{pts,shm}
    mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
    mount -t tmpfs tmpfs "$root/dev/shm"
    ln -s pts/ptmx "$root/dev/ptmx"
    ln -s null "$root/dev/kmsg"  # The kubelet does not start without it.
    ln -s /proc/self/fd "$root/dev/fd"
    ln -s fd/0 "$root/dev/stdin"
    ln -s fd/1 "$root/dev/stdout"
    ln -s fd/2 "$root/dev/stderr"
}

mount_kernel_interfaces() {
    local entry target type options
    mount -t proc proc "$root/proc"
    mount --bind "$root/proc/sys/net" "$root/proc/sys/net"
    mount --rbind "$root/proc/sys" "$root/proc/sys"
    mount -o remount,bind,ro "$root/proc/sys"
    for entry in "$root"/proc/{acpi,bus,fs,irq,scsi,sysrq-trigger}; do
        [[ ! -e $entry ]] || mount --bind -o ro "$entry" "$entry"
    done
    mount -t sysfs sysfs "$root/sys"
    mount -o remount,bind,ro "$root/sys"
    mount -t tmpfs -o mode=755 tmpfs "$root/sys/fs/cgroup"
    # Inside a cgroup namespace, a new mount shows only the sandbox's own part of the hierarchy.
    findmnt --noheadings --list --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS |
        while read -r target type options; do
            [[ $target == /sys/fs/cgroup/* ]] || continue
            mkdir "$root$target"
            mount -t "$type" -o "${options/,release_agent=*,/,}" "$type" "$root$target"
        done
}

boot() {
    local pid root=$state/root
    (($$ == 1)) || fail "boot is only for the first process of a new sandbox; use start"
    read -r pid _ < /proc/self/stat  # This /proc is still the machine's, so it gives the PID as seen outside.
    mount_folders "$@"
    mount_devices
    mount_kernel_interfaces
    cd "$root"
    mkdir .machine
    pivot_root . .machine
    export PATH=/usr/sbin:/usr/bin
    hash -r

    hostname node
    ip link set lo up
    ip link add node0 type bridge
    ip address add "$NODE_ADDRESS/24" dev node0
    ip link set node0 up
    printf '127.0.0.1 localhost\n%s node\n' "$NODE_ADDRESS" > /etc/hosts
    echo "nameserver $NODE_ADDRESS" > /etc/resolv.conf

    exec 3< "/.machine$state"
    umount --lazy /.machine
    mount --make-rshared /
    echo "$pid $(readlink /proc/self/ns/pid)" > /proc/self/fd/3/pid
    echo ready
    exec tini -- cat > /dev/null 3<&-
}

enter() {
    local pid namespace
    # After a crash, the recorded PID may belong to one of the machine's processes.
    read -r pid namespace < "$state/pid" && [[ $(readlink "/proc/$pid/ns/pid") == "$namespace" ]] ||
        fail "no sandbox is running in $state"
    join_cgroups
    exec "${WITHOUT_MACHINE_CAPABILITIES[@]}" \
        nsenter --target "$pid" --net --mount --pid --uts --ipc --cgroup --wdns=/work env --ignore-environment \
        HOME=/root LANG=C.UTF-8 PATH=/usr/local/bin:/usr/sbin:/usr/bin:/opt/conda/bin "$@"
}

case ${1-} in
    start | boot) cache=$(realpath "$2"); state=$(realpath "$3"); "$1" "${@:4}" ;;
    enter) state=$(realpath "$2"); enter "${@:3}" ;;
    *) sed -n '2,5s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
