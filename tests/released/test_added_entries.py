"""Pins of a recipe's text, number and array entries, and of the presets that are recipes.

The values were recorded from the commit that added them. Like the release's, they are never recorded again.
"""

import hashlib
import json
import os
import tarfile

import numpy as np
import pytest

from batchserver.config.files import load_config
from batchserver.datasets.identity import pipeline_identity
from released.cases import INPUTS, INPUTS_TIME, WORKING_DIRECTORY, Case, config_of, index_keys
from released.old_defaults import preset_overrides
from support.array_files import npy
from support.shards import write_shard

ENTRIES = {
    "captions": {"text": "txt", "choose": "lines", "shuffle_tags": True, "tag_dropout": 0.3, "dropout": 0.2},
    "labels": {"integer": "json", "key": "label", "one_hot": 5},
    "scores": {"number": "json", "key": "score"},
    "tokens": {"array": "json", "key": "tokens", "pad_to": "longest", "mask": "mask"},
    "latents": {"array": "npy", "moments": "log_variance", "shift": 1, "scale": 0.3, "bucket_by_shape": True},
}
PINS = {
    "identity": "acdcabc0cb686eda",
    "index_keys": "4e0b0d8cc206a050",
    "cursor": "53fa96903ae371d3",
    "batches": "99aef028ef9e9f7c",
}
PRESET_IDENTITIES = {
    "dit": "50a79a59d000f875",
    "imagenet": "ef8e2d0b34dfc23f",
    "imagenet_augmented": "d51deb57137b5b49",
    "clip": "787d1e3bb81e5683",
    "dino": "e0c0f482e4bfff78",
    "stable_diffusion": "9ccdb6fffb2e39cd",
    "flux": "be3a7df2b9d845a7",
    "controlnet": "ec05a26f26d989be",
    "editing": "88ed4662e1bb72cb",
    "kohya": "32b9f9a4072cc0e4",
    "edm_latents": "abb6bb40a42d5f4b",
}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def fields(n):
    return {
        "txt": b"a, b, c, %d\nd, e, f" % n,
        "json": json.dumps({"label": n % 5, "score": n / 8, "tokens": list(range(1 + n % 3))}).encode(),
        "npy": npy((np.arange(24, dtype=np.float16) / -8 - n / 4).reshape(2, 3 + n % 2, -1)),
    }


def test_entries(beside_inputs, tmp_path):
    shard = f"{WORKING_DIRECTORY}/entries.tar"
    write_shard(shard, [(f"{n:02}", fields(n)) for n in range(32)], tarfile.USTAR_FORMAT)
    os.utime(shard, (INPUTS_TIME, INPUTS_TIME))
    source = {"type": "webdataset", "shards": shard}
    case = Case("train", {"source": source, "pipeline": {"type": "recipe", "batch": ENTRIES}})
    with case.local_loader(tmp_path) as loader:
        steps = case.pinned_steps(loader)
        # Its history begins with notes, such as the version that saved it.
        cursor = {**loader.state_dict(), "history": loader.state_dict()["history"][-1]}
    assert len(steps) == 3
    identity = pipeline_identity(load_config(config_of([case], tmp_path)).dataset("train"))
    found = {"identity": identity, "index_keys": index_keys(tmp_path), "cursor": cursor, "batches": steps}
    assert {key: digest(value) for key, value in found.items()} == PINS


@pytest.mark.parametrize("preset", PRESET_IDENTITIES)
def test_presets(preset, beside_inputs, monkeypatch):
    for name in ("DATA_ROOT", "VALIDATION_ROOT", "TRAIN_SHARDS", "METADATA_FILE", "DATA_FILES"):
        monkeypatch.setenv(name, INPUTS)
    monkeypatch.delenv("RESOLUTION", raising=False)
    monkeypatch.delenv("NUM_CLASSES", raising=False)
    monkeypatch.setenv("MODEL", INPUTS)
    monkeypatch.setenv("TOKENIZER", INPUTS)
    # A tokenizer's files are the user's, and have pins of their own.
    monkeypatch.setattr("batchserver.pipelines.models.folders.ModelFolder.digest", "")
    config = load_config(preset, preset_overrides(preset, load_config(preset).datasets))
    identities = [pipeline_identity(dataset) for dataset in config.datasets.values()]
    assert digest(identities) == PRESET_IDENTITIES[preset]
