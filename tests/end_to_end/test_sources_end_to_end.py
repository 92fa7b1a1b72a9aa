"""The sources of loose files and `batchserver index`, through real commands, servers and loaders."""

import io
import json
import os
import re
import shutil
import tarfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from batchclient import CursorMismatch, RemoteLoader
from batchserver import LocalLoader
from batchserver.config.schema import parse_config
from batchserver.datasets import index_dataset
from batchserver.index import Index
from support.images import jpeg_bytes, write_image_folder
from support.indexing import names, take_scans, write_lines
from support.servers import Server, run_command, running_server, wait_until, write_config

SMALL_IMAGES = {"type": "class_conditional", "image_size": 8}
BUCKETED = "caption_folder"
BUCKET_BATCH = 2
CLASSES = {f"class_{label:03}/{item:04}.jpg": label for label in range(3) for item in range(8)}
CAPTIONED = {f"{number:02}.jpg": (128, 64) if number % 3 else (64, 128) for number in range(20)}

# For each dataset, the records that its filters leave, and the label or caption of each.
KEPT = {
    "image_folder": {name: label for name, label in CLASSES.items() if name != "class_001/0003.jpg"},
    "folder": {name[:-4]: label for name, label in CLASSES.items() if name != "class_002/0001.jpg"},
    "table": {name: 10 + label for name, label in CLASSES.items() if label != 1},
    "datalist": {name: 10 + label for name, label in CLASSES.items() if not name.endswith("0.jpg")},
    "caption_folder": {name: f"café {name}" for name in CAPTIONED if name not in ("04.jpg", "09.jpg")},
    "jsonl": {f"{file}:{n + 1}": 100 * file + n for file in range(2) for n in range(15) if n % 4 and n != 6},
}
CONTENT = {
    "image_folder": lambda batch: batch["labels"].tolist(),
    "folder": lambda batch: batch["labels"].tolist(),
    "table": lambda batch: batch["labels"].tolist(),
    "datalist": lambda batch: batch["labels"].tolist(),
    "caption_folder": lambda batch: batch.cond_text,
    "jsonl": lambda batch: batch[0].tolist(),
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    images = str(write_image_folder(root / "images", 3, 8, 16))
    archive = shutil.make_archive(str(root / "images"), "zip", images)
    rows = ["path,label", *(f"{name},{10 + label}" for name, label in CLASSES.items())]
    (root / "list.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    (root / "out.txt").write_text("\n".join(name for name in CLASSES if name.endswith("0.jpg")))
    (root / "flat").mkdir()
    for name, size in CAPTIONED.items():
        (root / "flat" / name).write_bytes(jpeg_bytes(*size))
        (root / "flat" / name).with_suffix(".txt").write_text(f"café {name}", encoding="utf-16")
    (root / "flat/09.jpg").write_text("<html>")
    (root / "template.txt").write_text("[filewords]")
    lines = [
        write_lines(
            root / str(file), [{"class_id": 100 * file + n, "tokens": [n], "q": n % 4} for n in range(15)]
        )
        for file in range(2)
    ]
    listed = {"root": images, "list_file": str(root / "list.csv"), "exclude_file": str(root / "out.txt")}
    bucketed = {"type": "bucketed_captions", "width": 128, "height": 128}
    datasets = {
        "image_folder": ({"root": images, "exclude": "class_001/0003.jpg"}, SMALL_IMAGES),
        "folder": ({"root": archive, "exclude": "class_002/0001"}, SMALL_IMAGES),
        "table": ({"files": str(root / "list.csv"), "root": images, "where": "label != 11"}, SMALL_IMAGES),
        "datalist": (listed, SMALL_IMAGES),
        "caption_folder": (
            {"root": str(root / "flat"), "exclude": ["04.jpg"]},
            {**bucketed, "template_file": str(root / "template.txt")},
        ),
        "jsonl": ({"path": lines, "where": "q > 0", "exclude": [7]}, {"type": "pretokenized"}),
    }
    return {
        "server": {"index_dir": str(root / "index")},
        "datasets": {
            kind: {"source": {"type": kind, **source}, "pipeline": pipeline}
            for kind, (source, pipeline) in datasets.items()
        },
    }


@pytest.fixture(scope="module")
def server(config, tmp_path_factory):
    with running_server(config, tmp_path_factory.mktemp("server")) as server:
        yield server


def run_ranks(new_loader, kind, world_size, batch_size, steps=None, state=None, **options):
    """The (name, content) of what all ranks get, step by step, and their common cursor afterwards."""
    options |= {"dataset": kind, "batch_size": batch_size, "world_size": world_size, "drop_last": False}
    by_step, states = {}, []
    for rank in range(world_size):
        with new_loader(rank=rank, **options) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
            loader.set_epoch(1)
            for step, batch in zip(range(steps or 1000), loader, strict=False):
                by_step[step, rank] = list(zip(loader.last_batch.names, CONTENT[kind](batch), strict=True))
            states.append(loader.state_dict())
    assert steps is None or all(state == states[0] for state in states)
    return [sample for place in sorted(by_step) for sample in by_step[place]], states[0]


def check_elastic_resume(new_loader, kind, layouts, steps, seed, whole):
    seen, state = [], None
    for (world_size, batch_size), count in zip(layouts, [*steps, None], strict=True):
        batch_size = BUCKET_BATCH if kind == BUCKETED else batch_size
        samples, state = run_ranks(new_loader, kind, world_size, batch_size, count, state, seed=seed)
        seen += samples
    assert seen == whole


@pytest.mark.parametrize("kind", KEPT)
@settings(max_examples=8)
@given(
    layouts=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2)), min_size=3, max_size=3),
    first_steps=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_ranks_partition_what_the_filters_leave_across_elastic_resumes(
    config, kind, layouts, first_steps, seed
):
    local = partial(LocalLoader, config)
    whole, _ = run_ranks(local, kind, 1, BUCKET_BATCH, seed=seed, shuffle=True)
    if kind == BUCKETED:  # its last batches are drawn with replacement
        assert len(whole) == len(KEPT[kind])
        assert set(whole) <= set(KEPT[kind].items())
        assert all(
            CAPTIONED[a] == CAPTIONED[b] for (a, _), (b, _) in zip(whole[::2], whole[1::2], strict=True)
        )
    else:
        assert sorted(whole) == sorted(KEPT[kind].items())
    check_elastic_resume(partial(local, shuffle=True), kind, layouts, [first_steps, 1], seed, whole)


@pytest.mark.parametrize("kind", KEPT)
def test_a_server_gives_the_same_records(config, server, kind):
    remote = partial(RemoteLoader, server.address)
    in_order, _ = run_ranks(remote, kind, 2, BUCKET_BATCH, shuffle=False)
    expected = list(KEPT[kind].items())
    assert in_order == (sorted(expected, key=lambda r: CAPTIONED[r[0]]) if kind == BUCKETED else expected)
    whole, _ = run_ranks(partial(LocalLoader, config), kind, 1, BUCKET_BATCH, seed=5, shuffle=True)
    assert whole != in_order
    check_elastic_resume(partial(remote, shuffle=True), kind, [(1, 3), (2, 2), (3, 1)], [2, 1], 5, whole)


def test_a_server_warns_of_lost_records_and_of_nothing_that_the_config_left_out(server):
    [warning] = [line for line in server.log.splitlines() if "WARNING" in line]
    assert re.search(r"caption_folder: .* lost: 1 x it is not an image \(09\.jpg\)", warning)


def test_a_zip_and_a_table_mix_with_a_cache_and_a_substitute(tmp_path):
    images = write_image_folder(tmp_path / "images", 2, 2, 16)
    (images / "class_000/0000.jpg").write_text("<html>")
    (tmp_path / "t.csv").write_text("path,kind\nclass_001/0000.jpg,7\nclass_001/0001.jpg,7\n")
    sources = {
        "zip": {"type": "folder", "root": shutil.make_archive(str(images), "zip", images)},
        "table": {
            "type": "table",
            "files": f"{tmp_path}/t.csv",
            "root": str(images),
            "fields": {"cls": "kind"},
        },
    }
    mixture = {
        "type": "mixture",
        "sources": {name: {"weight": 1, "source": sources[name]} for name in sources},
    }
    dataset = {"source": mixture, "pipeline": SMALL_IMAGES, "samples_per_epoch": 64}
    runs = []
    for cache in (None, {"size": "1MB"}):
        config = {
            "server": {"index_dir": f"{tmp_path}/index"},
            "datasets": {"train": dataset | {"cache": cache}},
        }
        with LocalLoader(config, batch_size=4, max_bad_share=1) as loader:
            runs.append([(batch["labels"].tolist(), batch["images"].tolist()) for batch in loader])
            assert loader.stats()["bad_records"] == 8
    assert runs[0] == runs[1]
    labels = [label for labels, _ in runs[0] for label in labels]
    assert labels.count(7) == 32 and set(labels) <= {0, 1, 7}


def test_an_added_file_ends_a_cursor_unless_the_snapshot_is_pinned(tmp_path):
    def loader(root, snapshot="auto"):
        source = {"type": "image_folder", "root": str(root), "snapshot": snapshot}
        datasets = {"train": {"source": source, "pipeline": SMALL_IMAGES}}
        return LocalLoader(
            {"server": {"index_dir": str(tmp_path / "index")}, "datasets": datasets}, batch_size=2
        )

    first = loader(write_image_folder(tmp_path / "images", 2, 3, 16))
    batches = iter(first)
    next(batches)
    state, rest = first.state_dict(), [batch["paths"] for batch in batches]
    mounted = shutil.copytree(tmp_path / "images", tmp_path / "mounted", copy_function=shutil.copy)
    loader(mounted).load_state_dict(state)
    (mounted / "class_000/new.jpg").write_bytes(jpeg_bytes(16, 16))
    with pytest.raises(CursorMismatch, match=state["fingerprint"][:8]):
        loader(mounted).load_state_dict(state)
    pinned = loader(mounted, state["fingerprint"])
    pinned.load_state_dict(state)
    assert [batch["paths"] for batch in pinned] == rest


def test_the_examples_of_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/reference/sources.md").read_text()
    examples = [text.replace("/data", str(tmp_path)) for text in re.findall(r"```yaml\n(.*?)```", page, re.S)]
    [folder] = [text for text in examples if "imagenet" in text]
    [shards] = [text for text in examples if "laion" in text]
    write_image_folder(tmp_path / "imagenet/train", 1, 2, 16)
    good = {"aesthetic": 6, "language": "de", "original_width": 512}
    changes = [{}, {"aesthetic": 5}, {"language": "fr"}, {"original_width": 511}, {}]
    (tmp_path / "laion").mkdir()
    with tarfile.open(tmp_path / "laion/00000.tar", "w") as tar:
        for key, change in enumerate(changes):
            fields = {"jpg": jpeg_bytes(16, 16), "txt": b"a cat", "json": json.dumps(good | change).encode()}
            for field, data in fields.items():
                member = tarfile.TarInfo(f"{key:09}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    (tmp_path / "takedowns.txt").write_text("000000004\n")

    for text, pipeline, expected in [
        (folder, "pyramid_flow", ["class_000/0000.jpg", "class_000/0001.jpg"]),
        (shards.replace("00999", "00000"), "sdxl", ["00000.tar/000000000"]),
    ]:
        config = parse_config(
            {"datasets": {"train": yaml.safe_load(text) | {"pipeline": {"type": pipeline}}}}
        )
        [snapshot] = index_dataset(config.dataset("train"), Index(str(tmp_path / "index")))
        assert names(snapshot) == expected


FILES = "abcd"


@pytest.fixture
def watched(tmp_path):
    """A config whose pipeline notes the scan of each file, and waits while `<file>.hold` exists."""
    paths = [
        write_lines(
            tmp_path / file, [{"class_id": n, "tokens": [n], "file": str(tmp_path / file)} for n in range(3)]
        )
        for file in FILES
    ]
    lines = {
        "source": {"type": "jsonl", "path": paths},
        "pipeline": {"type": "support.indexing:WatchedTokens"},
    }
    return {"datasets": {"jsonl": lines}}


def scanned(folder):
    return "".join(file for file, _ in take_scans(folder))


def test_indexing_in_parts_and_verifying(watched, tmp_path):
    index = partial(run_command, "index", "--config", write_config(watched, tmp_path))
    assert (index("--part", "1/2").returncode, scanned(tmp_path)) == (0, "bd")
    assert (index("--part", "0/2").returncode, scanned(tmp_path)) == (0, "ac")
    joined = index()
    assert (joined.returncode, scanned(tmp_path)) == (0, "")
    assert re.search(r"12 records, snapshot [0-9a-f]{32}", joined.stdout)
    assert (index("--verify").returncode, scanned(tmp_path)) == (0, FILES)

    edited = tmp_path / "c"
    times = edited.stat()
    edited.write_text(edited.read_text().replace('"tokens": [1]', '"tokens": [7]'))
    os.utime(edited, ns=(times.st_atime_ns, times.st_mtime_ns))
    verified = index("--verify")
    assert (verified.returncode, verified.stdout) == (1, "jsonl: c:2: has changed\n")


def test_two_servers_race_on_a_cold_index_whose_first_builder_was_killed(watched, tmp_path):
    hold = tmp_path / "c.hold"
    hold.touch()
    with ExitStack() as stack:

        def start():
            server = Server(watched, tmp_path)
            stack.callback(server.kill)
            return server

        def is_held(server):
            assert server.process.poll() is None, server.log
            log = tmp_path / "scans.log"
            return log.exists() and f"c {server.process.pid}\n" in log.read_text()

        killed = start()
        wait_until(lambda: is_held(killed))
        killed.kill()
        racing = [start(), start()]
        wait_until(lambda: all(map(is_held, racing)))
        assert not any("serving on" in server.log for server in racing)
        hold.unlink()
        runs = [run_ranks(partial(RemoteLoader, s.wait_until_ready().address), "jsonl", 1, 5) for s in racing]

    assert runs[0] == runs[1]
    assert sorted(runs[0][0]) == [(f"{file}:{n + 1}", n) for file in FILES for n in range(3)]
    take_scans(tmp_path)
    config = {**watched, "server": {"index_dir": str(tmp_path / "index")}}
    assert (run_ranks(partial(LocalLoader, config), "jsonl", 1, 5), scanned(tmp_path)) == (runs[0], "")
