import os
import signal
import sys
from contextlib import closing

import psutil
import pytest

from batchproto.processes import ChildProcess, cause_of_death
from support import children
from support.servers import is_gone, wait_until


def test_a_child_exchanges_objects_and_its_end_is_seen():
    with closing(ChildProcess(children.echo, environment={**os.environ, "GREETING": "hello"})) as child:
        child.connection.send({1, 2})
        assert child.connection.recv() == ({1, 2}, "hello")
        with pytest.raises(EOFError):
            child.connection.recv()
        assert cause_of_death(child.wait()) == "exited with status 7"


def test_what_a_child_started_ends_with_it():
    with closing(ChildProcess(children.start_a_program_and_hang)) as child:
        program = psutil.Process(child.connection.recv()[1])
        os.kill(child.pid, signal.SIGKILL)
        assert "signal 9" in cause_of_death(child.wait())
        wait_until(lambda: is_gone(program))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the child must be able to run a thread")
def test_a_hung_child_and_what_it_started_end_with_a_killed_parent():
    with closing(ChildProcess(children.be_a_parent)) as parent:
        descendants = [psutil.Process(pid) for pid in parent.connection.recv()]
        os.kill(parent.pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, descendants)), 20)
