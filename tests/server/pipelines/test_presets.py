import subprocess
import sys
from importlib import resources

import pytest
import torch

from batchserver import LocalLoader
from batchserver.config.files import load_config
from support.pipeline_checks import layout
from support.pipeline_data import RECIPE_PRESETS, write_layouts

TEXT = {"captions": (str, 2)}
PIXELS = {"images": (torch.float32, 2, 512, 512, 3), **TEXT}
SIZE_KEYS = ("original_size_as_tuple", "target_size_as_tuple", "crop_coords_top_left")
SDXL = {"images": (torch.float32, 2, 256, 256, 3), **TEXT, **dict.fromkeys(SIZE_KEYS, (torch.int64, 2, 2))}
PRECACHED = {"images_moments": (torch.float16, 2, 1, 2, 3), "captions_encoded": (torch.float32, 2, 6)}
LABELS = {"labels": (torch.int64, 2), "negative_labels": (torch.int64, 2), "ids": (int, 2), "name": (str, 2)}
TOKENIZER = {
    "image": (torch.float32, 2, 3, 256, 256),
    "attention_mask": (torch.float32, 2, 128),
    "class_id": (torch.int64, 2),
    "__key__": (str, 2),
}
PROMPTS = {"cond_text": (str, 2), "filename": (str, 2), "cond": (type(None), 2)}
LAYOUTS = {
    "text_image.yaml": {"train": PIXELS, "validation": PIXELS},
    "synthetic.yaml": {"train": PIXELS, "validation": PIXELS},
    "sdxl.yaml": {"train": SDXL, "validation": SDXL},
    "precached.yaml": {"train": PRECACHED, "validation": PRECACHED},
    "bucketed_captions.yaml": {"train": {"pixel_values": (torch.float32, 2, 3, 256, 512), **PROMPTS}},
    "class_conditional.yaml": {
        "train": {"images": (torch.float32, 2, 3, 256, 256), "paths": (str, 2), **LABELS},
        "validation": {"noise": (torch.float32, 2, 4, 32, 32), **LABELS},
    },
    "tokenizer_images.yaml": {"train": TOKENIZER, "validation": TOKENIZER},
    "pretokenized.yaml": {"train": {0: (torch.int64, 2), 1: (torch.int64, 2, 6)}},
}


@pytest.fixture(scope="module", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("VAE", raising=False)
        for name, path in write_layouts(tmp_path_factory.mktemp("data")).items():
            patch.setenv(name, path)
        yield


def test_every_preset_is_listed_here():
    presets = {file.name for file in (resources.files("batchserver.config") / "presets").iterdir()}
    assert presets == {
        *LAYOUTS,
        "imagenet_pyramid.yaml",
        "wan.yaml",
        "flux_latents.yaml",
        "native_resolution.yaml",
        *(f"{name}.yaml" for name in RECIPE_PRESETS),
    }


@pytest.mark.parametrize("preset", LAYOUTS)
def test_each_dataset_of_a_preset_yields_its_batch(preset):
    assert load_config(preset).datasets.keys() == LAYOUTS[preset].keys()
    for dataset, expected in LAYOUTS[preset].items():
        with LocalLoader(preset, dataset=dataset, batch_size=2) as loader:
            batches = loader if preset == "bucketed_captions.yaml" else [next(iter(loader))]
            assert expected in [layout(b if isinstance(b, dict) else dict(enumerate(b))) for b in batches]


@pytest.mark.parametrize("preset", ["text_image", "sdxl", "precached", "tokenizer_images"])
def test_training_drops_its_tail_and_validation_keeps_it(preset):
    lengths = [len(LocalLoader(preset, dataset=name, batch_size=5)) for name in ("train", "validation")]
    assert lengths == [48 // 5, 28 // 5 + 1]


def test_validation_can_be_left_out(monkeypatch):
    monkeypatch.delenv("VALIDATION_SHARDS")
    assert list(load_config("sdxl.yaml", ["datasets.validation=null"]).datasets) == ["train"]


def test_presets_without_models_or_tensors_build_batches_without_torch():
    script = """
import sys
from batchproto import batch_pb2 as pb
from batchserver.config.files import load_config
from batchserver.datasets import index_dataset, open_dataset
from batchserver.datasets.opening import open_index

for preset in sys.argv[1:]:
    config = load_config(preset)
    train = config.dataset("train")
    dataset = open_dataset(train, index_dataset(train, open_index(config.server)))
    address = pb.Address(size=2, order=pb.OrderChoice(batch_size=2, world_size=1))
    assert dataset.build(dataset.fetch(address)).encode(pb.BatchRequest())
    assert "torch" not in sys.modules, preset
"""
    subprocess.run([sys.executable, "-c", script, *LAYOUTS], check=True)
