"""The sandbox is apart from the machine. These checks only read."""

import os


def test_it_has_its_own_namespaces(sandbox):
    for kind in ("net", "mnt", "pid", "uts", "ipc", "cgroup"):
        assert sandbox.run(f"readlink /proc/self/ns/{kind}").strip() != os.readlink(f"/proc/self/ns/{kind}")
    assert all(line.endswith(":/") for line in sandbox.run("cat /proc/self/cgroup").splitlines())


def test_it_has_no_route_out(sandbox):
    assert not sandbox.run("ip -4 route show default; ip -6 route show default")


def test_the_kernel_settings_and_the_repository_are_read_only(sandbox):
    for folder in ("/proc/sys/kernel", "/proc/sys/vm", "/sys", "/source", "/opt/cache"):
        assert sandbox.run(f"findmnt --noheadings --output VFS-OPTIONS --target {folder}").startswith("ro,")
