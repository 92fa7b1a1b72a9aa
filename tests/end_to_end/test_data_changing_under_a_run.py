"""Two ranks and two real servers, while the data grows and the servers restart."""

import contextlib
import hashlib
import itertools
import json

import pytest

from batchclient import CursorMismatch, RemoteLoader
from batchserver import LocalLoader
from support.images import jpeg_bytes, write_image_folder
from support.servers import Server

RANKS = (0, 1)


class Fleet:
    """Two servers that share an index, and come back at their addresses."""

    def __init__(self, folder):
        self.folder = folder
        self.servers = []

    def config(self, source_keys=(), **dataset_keys):
        source = {"type": "image_folder", "root": str(self.folder / "images"), **dict(source_keys)}
        pipeline = {"type": "class_conditional", "image_size": 16}
        return {
            "server": {"index_dir": str(self.folder / "index")},
            "datasets": {"train": {"source": source, "pipeline": pipeline, **dataset_keys}},
        }

    def restart(self, config):
        ports = [server.port for server in self.servers] or [0, 0]
        self.stop()
        self.servers = [Server(config, self.folder, port=port) for port in ports]
        for server in self.servers:
            server.wait_until_ready()

    def stop(self):
        for server in self.servers:
            server.kill()

    def loader(self, rank):
        addresses = [server.address for server in self.servers]
        return RemoteLoader(addresses, batch_size=2, rank=rank, world_size=2, prefetch=1)


@pytest.fixture
def fleet(tmp_path):
    write_image_folder(tmp_path / "images", ["cat", "dog"], 12, size=24)
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.stop()


def train(ranks, steps=None):
    """Each sample of one pass as its name, its label and a digest of its pixels, in the stream's order."""
    samples = []
    for batches in itertools.islice(zip(*ranks, strict=True), steps):
        for loader, batch in zip(ranks, batches, strict=True):
            digests = [hashlib.sha256(image.numpy().tobytes()).hexdigest() for image in batch["images"]]
            samples += zip(loader.last_batch.names, batch["labels"].tolist(), digests, strict=True)
    return samples


def test_a_run_outlives_new_files_and_a_resume_takes_them_up(fleet, caplog):
    local = [LocalLoader(fleet.config(), batch_size=2, rank=rank, world_size=2) for rank in RANKS]
    undisturbed = [train(local) for _ in range(3)]
    fleet.restart(fleet.config())
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(fleet.loader(rank)) for rank in RANKS]
        seen = train(ranks, 2)

        write_image_folder(fleet.folder / "images", ["ant"], 3, size=32)
        (fleet.folder / "images/cat/new.jpg").write_bytes(jpeg_bytes(24, 24, seed=99))
        fleet.restart(fleet.config())
        ranks[1].close()  # one rank keeps its connections, and the other makes new ones
        seen += train(ranks) + train(ranks, 2)
        assert seen == undisturbed[0] + undisturbed[1][:8]
        state = json.loads(json.dumps(ranks[0].state_dict()))
        assert state == ranks[1].state_dict()

        def resumed(state):
            loaders = [stack.enter_context(fleet.loader(rank)) for rank in RANKS]
            for loader in loaders:
                with pytest.raises(CursorMismatch, match="on_mismatch='finish_epoch'"):
                    loader.load_state_dict(state)
                loader.load_state_dict(state, on_mismatch="finish_epoch")
            return loaders

        with (
            fleet.loader(0) as loader,
            pytest.raises(CursorMismatch, match=r"cannot be served.*'next_epoch'"),
        ):
            loader.load_state_dict({**state, "fingerprint": "0" * 32}, on_mismatch="finish_epoch")

        # The new class would take the cats' label, so the resumed run stops at the epoch's end.
        stopping = resumed(state)
        assert train(stopping) == undisturbed[1][8:]
        with pytest.raises(CursorMismatch, match=r'classes: \["cat", "dog", "ant"\]'):
            stopping[0].set_epoch(2)

        # With the line that it gave, and one record denied.
        denied, _, _ = undisturbed[2][-1]
        fleet.restart(fleet.config({"classes": ["cat", "dog", "ant"]}, deny=[denied]))

        def agree(samples, expected):
            assert denied not in [name for name, _, _ in samples]
            return all(got == want or want[0] == denied for got, want in zip(samples, expected, strict=True))

        moving = resumed(state)
        assert agree(train(moving), undisturbed[1][8:])
        assert len(moving[0]) == 6
        labels = {name: label for name, label, _ in train(moving)}
        assert len(moving[0]) == 7 and len(labels) == 27 and "cat/new.jpg" in labels
        by_class = {(name.partition("/")[0], label) for name, label in labels.items()}
        assert by_class == {("cat", 0), ("dog", 1), ("ant", 2)}

        # The first job is still on its snapshot. It takes the longer deny list, and says when.
        caplog.clear()
        for loader in ranks:
            loader.set_epoch(2)
        assert agree(train(ranks), undisturbed[2])
        grown = "at step 8 the `deny` list of dataset 'train' has grown from 0 names to 1"
        assert caplog.messages.count(grown) == 2
