"""Runs tasks one at a time in a child process, so that a task that crashes or hangs costs only that child.

Scanning for the index, `check --all`, `warm` and `prepare` all use this protocol:

1. The parent sends a `setup` function. The child calls it to get the function that handles tasks, and answers
   with an empty `_Result`.
2. The parent sends a task. The child answers with one `_Result`, or with the `BatchServerError` that the task
   raised. Any other exception ends the child, which prints the traceback.

Between answers the child sends heartbeats, but only while its work calls `note_activity`. During a task
it may also call `ask_parent`, for work that only the parent can do.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

from batchproto.processes import ChildProcess, cause_of_death
from batchserver.core.errors import BatchServerError
from batchserver.core.runtime.activity import activity, note_activity

T = TypeVar("T")
R = TypeVar("R")

_POLL_SECONDS = 0.1
_HEARTBEAT = "heartbeat"


class ChildLost(Exception):
    """The child died, hung or was stopped. The message says which, and can follow the name of the process."""


class _Result(NamedTuple):
    value: Any


class _Question(NamedTuple):
    value: Any


_ask_parent: Callable[[Any], Any] | None = None


def ask_parent(question: Any) -> Any:
    """In a child, return what the parent's `answer` function gives. The wait does not count as a hang."""
    assert _ask_parent is not None
    return _ask_parent(question)


class TaskProcess(Generic[T, R]):
    """The parent's handle on one child. One thread at a time may use it, and `stop` interrupts its waits.

    After `ChildLost`, the only valid call is `close`.
    """

    def __init__(
        self,
        stop: threading.Event,
        environment: Mapping[str, str] | None = None,
        answer: Callable[[Any], Any] | None = None,
    ) -> None:
        self._stop = stop
        self._answer = answer
        self._child = ChildProcess(_serve_tasks, environment=environment)

    def set_up(self, setup: Callable[[], Callable[[T], R]]) -> None:
        """Call `setup` in the child. It must be picklable, and return the function that handles each task."""
        self._ask(setup, math.inf)

    def run(self, task: T, stuck_seconds: float = math.inf) -> R:
        """Return the task's result. The child counts as hung after `stuck_seconds` without activity."""
        result: R = self._ask(task, stuck_seconds)
        return result

    def close(self) -> None:
        self._child.close()

    def _ask(self, request: object, stuck_seconds: float) -> Any:
        try:
            self._child.connection.send(request)
            answer = self._wait_for_answer(stuck_seconds)
        except (EOFError, OSError):
            raise ChildLost(cause_of_death(self._child.wait())) from None
        if isinstance(answer, BatchServerError):
            raise answer
        return answer.value

    def _wait_for_answer(self, stuck_seconds: float) -> _Result | BatchServerError:
        # Polls are counted instead of timed, so that a suspended command does not look like a hang.
        silent_polls = 0
        while not self._stop.is_set():
            if silent_polls * _POLL_SECONDS >= stuck_seconds:
                raise ChildLost(f"hung for {stuck_seconds:g} s (server.stuck_seconds)")
            silent_polls += 1
            if self._child.connection.poll(_POLL_SECONDS):
                silent_polls = 0
                message = self._child.connection.recv()
                note_activity()
                if isinstance(message, _Result | BatchServerError):
                    return message
                if isinstance(message, _Question) and self._answer:
                    self._child.connection.send(self._answer(message.value))
        raise ChildLost("was stopped")


def _serve_tasks(connection: Connection) -> None:
    """The child's main function."""
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    def ask(question: Any) -> Any:
        try:
            send(_Question(question))
            return connection.recv()
        except (EOFError, ConnectionError):  # The parent has ended.
            os._exit(1)

    global _ask_parent
    _ask_parent = ask
    try:
        setup = connection.recv()
    except Exception as error:
        send(BatchServerError(f"a child process cannot load its work: {error!r}"))
        return
    try:
        handle = setup()
    except BatchServerError as error:
        send(error)
        return
    threading.Thread(target=_send_heartbeats, args=(send,), name="heartbeat", daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has ended.
        send(_Result(None))
        while True:
            try:
                send(_Result(handle(connection.recv())))
            except BatchServerError as error:
                send(error)


def _send_heartbeats(send: Callable[[object], None]) -> None:
    reported = activity()
    with contextlib.suppress(OSError):
        while True:
            time.sleep(_POLL_SECONDS)
            if activity() != reported:
                reported = activity()
                send(_HEARTBEAT)
