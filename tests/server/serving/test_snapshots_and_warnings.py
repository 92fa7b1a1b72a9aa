import json

import grpc
import pytest

from support.ailing import files_dataset, pipeline
from support.calls import BatchCall, channel_to, describe
from support.servers import running_server, wait_until
from support.status import get, status_port
from support.toys import config_of

Code = grpc.StatusCode


def test_a_restarted_server_serves_the_snapshot_that_a_client_names(tmp_path):
    config = config_of(files_dataset(tmp_path / "data", [b"x"] * 4))
    with running_server(config, tmp_path) as server, channel_to(server.address) as channel:
        old = describe(channel)
    (tmp_path / "data/a/0-new.jpg").write_bytes(b"y")
    with running_server(config, tmp_path) as server, channel_to(server.address) as channel:
        assert BatchCall(channel, signature=old.signature).code() == Code.FAILED_PRECONDITION
        assert describe(channel, snapshots={"": old.sources[0].fingerprint}).signature == old.signature
        names = BatchCall(channel, signature=old.signature).header().names
        assert names == [b"a/0.jpg", b"a/1.jpg", b"a/2.jpg", b"a/3.jpg"]
        assert describe(channel).length == 5 and b"a/0-new.jpg" in BatchCall(channel).header().names
        with pytest.raises(grpc.RpcError) as refusal:
            describe(channel, snapshots={"": "0" * 32})
        assert refusal.value.code() == Code.NOT_FOUND


def test_warnings_reach_the_client_the_page_and_once_the_log(tmp_path):
    config = {"server": {"status_port": 0}, **config_of(pipeline("WarningAboutData"))}
    with running_server(config, tmp_path, workers=2) as server:
        for offset in (0, 4, 0):
            with channel_to(server.address) as channel:
                (warning,) = BatchCall(channel, offset=offset).header().doubts
            assert (warning.what, warning.count, warning.names[0]) == ("odd items", 2, b"%d" % (offset + 1))

        def counts():
            warnings = json.loads(get(status_port(server), "/status.json").text)["doubts"]
            return {(warning["dataset"], warning["what"]): warning["count"] for warning in warnings}

        wait_until(lambda: counts() == {("train", "odd <b>models</b>"): 1, ("train", "odd items"): 6})
        assert server.log.count("set `even: true`") == server.log.count("set `odd: false`") == 1
