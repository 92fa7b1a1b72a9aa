"""What the tests of `ChildProcess` run in a child."""

import ctypes
import os
import subprocess
import sys

from batchproto.processes import ChildProcess


def echo(connection):
    connection.send((connection.recv(), os.environ.get("GREETING")))
    sys.exit(7)


def start_a_program_and_hang(connection):
    """It hangs in native code that holds the interpreter's lock, so no thread of its own can end it."""
    program = subprocess.Popen(["sleep", "100"])
    connection.send([os.getpid(), program.pid])
    ctypes.PyDLL(None).sleep(100)


def be_a_parent(connection):
    child = ChildProcess(start_a_program_and_hang)
    connection.send(child.connection.recv())
    child.wait()
