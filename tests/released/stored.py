"""What users keep on disk: which cases have a pin in `stored/`, and how the release wrote each."""

import json
import shutil
from pathlib import Path
from unittest import mock

import torch.distributed.checkpoint as dcp

from batchserver.cli import main
from released.cases import ALL_CASES, HERE, config_of
from released.runs import RUNS

STORED = HERE / "stored"

INDEXED = (
    "source_image_folder",
    "source_caption_folder",
    "source_datalist",
    "source_jsonl",
    "source_shard_folder",
    "source_compressed_shards",
    "where",
    "exclusions_and_version",
    "sdxl_aspect_buckets",
    "user_accept_and_bucket",
    "recipe_on_class_folders",
    "recipe_on_a_folder",
    "recipe_on_a_zip",
    "recipe_on_a_list",
    "recipe_on_shards",
    "recipe_on_a_table",
    "recipe_on_parquet",
    "recipe_on_arrow",
    "recipe_on_pairs",
    "recipe_on_videos",
    "order_weighted",
    "recipe_with_a_join",
)
MISREAD = tuple(name for name, case in ALL_CASES.items() if case.misread)
CACHED = (
    "text_image",
    "pyramid_flow",
    "precached_whole_dict",
    "mixture",
    "user_image_pipeline",
    "user_draws",
    "recipe_on_a_folder",
    "recipe_on_a_table",
    "recipe_on_parquet",
    "recipe_on_pairs",
    "recipe_on_videos",
    "recipe_with_a_users_step",
)
CACHED_IN_VERSION_2 = ("recipe_with_stored_jpegs",)
PREPARED = ("recipe_with_stored_jpegs", "order_weighted")
SPOOLED = ("recipe_on_compressed_shards",)
ENCODED = ("bucketed_captions_encoded",)
CHECKPOINTED = ("history", "mixture_reweighted_twice")


def cache_overrides(folder):
    return ["cache.size=1MB", f"cache.dir={folder}"]


def encoding_overrides(folder):
    return [f"pipeline.encoding_cache_dir={folder}"]


def spool_overrides(folder):
    return [f"source.spool_dir={folder}"]


def copy_of(kind, name, scratch):
    """Opening a stored folder may write to it, so tests never open the committed one.

    The copy has fresh times, because a released cache is used only if it is newer than the data and the code.
    """
    return shutil.copytree(STORED / kind / name, scratch / kind, copy_function=shutil.copy)


def without_change_times():
    """Version 2 of the cache records each file's change time, which cannot be set on a copy of the inputs."""
    from batchserver.storage import local

    real = local.FileInfo
    return mock.patch.object(local, "FileInfo", lambda *fields: real(*fields[:4], changed_ns=0))


def _write_index(name, folder):
    with ALL_CASES[name].local_loader(folder) as loader:
        loader.state_dict()  # The first use builds the index.


def _write_cache(name, folder):
    with ALL_CASES[name].local_loader("local-index", cache_overrides(folder)) as loader:
        ALL_CASES[name].pinned_steps(loader)


def _write_cache_in_version_2(name, folder):
    with without_change_times():
        _write_cache(name, folder)


def _write_prepared(name, folder):
    Path("config.json").write_text(json.dumps(config_of([ALL_CASES[name]], "local-index")))
    assert not main(["prepare", "--config", "config.json", f"datasets.{name}.prepared={folder}"])


def _write_encodings(name, folder):
    with ALL_CASES[name].local_loader("local-index", encoding_overrides(folder)) as loader:
        ALL_CASES[name].pinned_steps(loader)


def _write_spool(name, folder):
    with ALL_CASES[name].local_loader("local-index", spool_overrides(folder)) as loader:
        ALL_CASES[name].pinned_steps(loader)


def _write_checkpoint(name, folder):
    with RUNS[name].trained_loader() as loader:
        dcp.save({"loader": loader}, checkpoint_id=folder, no_dist=True)


# For each folder of `stored/`: the names in it, and `write(name, folder)`.
KINDS = {
    "indexes": (INDEXED + MISREAD, _write_index),
    "caches": (CACHED, _write_cache),
    "caches_2": (CACHED_IN_VERSION_2, _write_cache_in_version_2),
    "prepared": (PREPARED, _write_prepared),
    "encodings": (ENCODED, _write_encodings),
    "spools": (SPOOLED, _write_spool),
    "checkpoints": (CHECKPOINTED, _write_checkpoint),
}
