"""Doing something at any one line of the client."""

import contextlib
import itertools
import sys
from pathlib import Path

import batchclient

CLIENT = str(Path(batchclient.__file__).parent)


@contextlib.contextmanager
def at_line(number, action):
    """Call `action` just before this thread runs its `number`th line of the client. Yields whether it did."""
    lines = itertools.count()
    reached = []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(CLIENT):
            return None
        if event == "line" and next(lines) == number:
            reached.append(True)
            action()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(before)


def interrupt():
    raise KeyboardInterrupt
