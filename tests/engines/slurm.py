"""A Slurm cluster of one node in the sandbox, with batchserver installed for an ordinary user."""

import contextlib
from collections.abc import Iterator

from engines.sandbox import NODE_ADDRESS, Sandbox, wait_until

USER = "researcher"

# The node's name does not resolve. It claims more than it has, and plain files stand for GPUs.
CONFIG = f"""
ClusterName=sandbox
SlurmctldHost=node({NODE_ADDRESS})
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/var/spool/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=2,batch_sched_delay=0
GresTypes=gpu
NodeName=alias NodeHostname=node NodeAddr={NODE_ADDRESS} CPUs=128 RealMemory=256000 Gres=gpu:4
PartitionName=cpu Nodes=alias Default=YES
PartitionName=gpu Nodes=alias
"""


@contextlib.contextmanager
def running_slurm(sandbox: Sandbox, trainer_image: str) -> Iterator[None]:
    # The image's Python is Debian's, as the node's is, so its environment works on the node.
    sandbox.run(f"c=$(docker create {trainer_image}); docker cp $c:/opt/venv /opt; docker rm $c")
    sandbox.run(f"useradd --create-home {USER}; install -d -o munge /run/munge /var/log/munge")
    sandbox.run("cat > /etc/slurm/slurm.conf", input=CONFIG)
    sandbox.run("touch /dev/gpu{0..3}; echo 'Name=gpu File=/dev/gpu[0-3]' > /etc/slurm/gres.conf")
    with sandbox.daemon("munged", "setpriv --reuid munge --regid munge --clear-groups munged --foreground"):
        wait_until(lambda: sandbox.succeeds("munge --no-input"), "munged", 60)
        with sandbox.daemon("slurmctld", "slurmctld -D"), sandbox.daemon("slurmd", "slurmd -D -N alias"):
            wait_until(lambda: sandbox.succeeds("sinfo --Node --states=idle | grep alias"), "the node", 120)
            yield
