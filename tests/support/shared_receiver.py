"""One receiver for many `RemoteLoader`s, since starting one for each costs more than most tests do."""

import contextlib

import pytest

from batchclient.receiver.process import ReceiverProcess


@contextlib.contextmanager
def shared_receiver():
    """The loaders created in this block use one real child process, which serves each on a socket of its own.

    Closing a loader closes its socket and its connections. The process ends with the block.
    """
    receiver = ReceiverProcess()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchclient.remote.ReceiverProcess", lambda: receiver)
        patch.setattr("batchclient.remote._RemoteConnector.close", lambda connector: None)
        try:
            yield
        finally:
            receiver.stop()
