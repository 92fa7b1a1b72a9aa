"""Recipes behind a dataset: any chain of steps gives the same bytes however it is served."""

import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchclient import LoaderError, RemoteLoader
from batchserver import BatchServerError, LocalLoader
from batchserver.pipelines.recipe import STEP_TYPES
from support.images import encoded, jpeg_bytes, photo
from support.servers import running_server
from support.shards import write_shard
from support.toys import config_of

# The last is large enough to be decoded at reduced size before a resize to 96.
SIZES = [(64, 48), (48, 64), (57, 57), (90, 41), (41, 90), (70, 52), (52, 70), (900, 800)]
SIDES = st.integers(17, 40)
FILTERS = st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos", "box"])
MODES = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
CHANCES = st.sampled_from([1, 1, 0.5])


def step(name, p=CHANCES, **arguments):
    return st.fixed_dictionaries({name: st.fixed_dictionaries({"p": p, **arguments})})


def crops(p):
    size = st.lists(SIDES, min_size=2, max_size=2)
    return st.one_of(
        step("random_resized_crop", p, size=size, interpolation=FILTERS),
        step("random_crop", p, size=size, pad_if_needed=st.just(True), padding_mode=MODES),
        step("center_crop", p, size=size),
        step("resize", p, size=size, interpolation=FILTERS),
        step("adm_crop", p, size=SIDES),
    )


GEOMETRY = st.one_of(
    step("resize", size=st.sampled_from([96, 33]), interpolation=FILTERS),
    step("pad", padding=st.lists(st.integers(0, 9), min_size=4, max_size=4), padding_mode=MODES),
    step("random_horizontal_flip"),
    step("random_vertical_flip"),
    crops(CHANCES),
)
GEOMETRIC = {name for name, home in STEP_TYPES.items() if ".geometry:" in home}
COLOUR = st.one_of(
    step("support.recipe_steps:posterize", bits=st.just(5)),
    step("support.recipe_steps:add_noise"),
    step("color_jitter", brightness=st.just(0.4), contrast=st.just(0.4), hue=st.just(0.1)),
    step("gaussian_blur", kernel_size=st.just(3)),
    step("random_erasing"),
    step("rand_augment"),
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    files = [jpeg_bytes(*size, seed=number) for number, size in enumerate(SIZES)]
    samples = [(f"{number}", {"jpg": file, "copy.jpg": file}) for number, file in enumerate(files)]
    return {"type": "webdataset", "shards": write_shard(tmp_path_factory.mktemp("pairs") / "0.tar", samples)}


def by_position(*loaders):
    """Each entry's bytes at each position of an epoch, over all ranks."""
    found = {}
    for loader in loaders:
        loader.set_epoch(0)
        for batch in loader:
            for row, position in enumerate(loader.last_batch.positions):
                found[position] = {key: value[row].numpy().tobytes() for key, value in batch.items()}
    assert found
    return found


def served(dataset, batch_size=4, world_size=1):
    found = {}
    for rank in range(world_size):
        with LocalLoader(config_of(dataset), batch_size=batch_size, rank=rank, world_size=world_size) as it:
            found |= by_position(it)
    return found


@settings(max_examples=25)
@given(
    st.lists(GEOMETRY | COLOUR, max_size=5),
    crops(st.just(1)),
    st.sampled_from([None, 2]),
    st.sampled_from(["fast", "exact"]),
)
def test_any_chain_gives_the_same_bytes_however_it_is_served(source, steps, last, views, fidelity):
    def dataset(steps, **keys):
        batch = {
            "x": {"image": "image", "steps": [*steps, last], "views": views},
            "pair": {"image": "copy.jpg", "follows": "x"},
            "offset": {"crop_offset": "x"},
        }
        return {
            "source": source,
            "pipeline": {"type": "recipe", "fidelity": fidelity, "batch": batch},
            **keys,
        }

    expected = served(dataset(steps))
    assert len(expected) == len(SIZES)
    assert served(dataset(steps), batch_size=2, world_size=2) == expected
    with tempfile.TemporaryDirectory() as folder:
        cached = dataset(steps, cache={"size": "20MB", "dir": folder})
        assert served(cached) == expected
        with LocalLoader(config_of(cached), batch_size=4) as warm:
            assert by_position(warm) == expected
            assert warm.stats()["cache_hits"] == len(SIZES)

    # The pair is a copy of the image, so it must equal the image that has had only the geometry.
    # RandAugment's warps cannot be had without its colours, and are tested with that step.
    if not any("rand_augment" in each for each in steps):
        geometry = [each for each in steps if GEOMETRIC.intersection(each)]
        for position, sample in served(dataset(geometry)).items():
            error = np.frombuffer(expected[position]["pair"], "f4") - np.frombuffer(sample["x"], "f4")
            # Only the image itself may be decoded at reduced size.
            assert np.abs(error).mean() <= (0 if fidelity == "exact" else 1.5 / 255)


def test_workers_serve_buckets_as_this_process_does_and_import_no_torch(source, tmp_path):
    steps = [
        {"fill_bucket": {"crop": "random"}},
        "random_horizontal_flip",
        {"normalize": {"mean": 0, "std": 2}},
    ]
    batch = {
        "x": {"image": "copy.jpg", "steps": steps},
        "pair": {"image": "image", "follows": "x", "channels": 1},
        "size": {"target_size": "x"},
    }
    recipe = {"type": "recipe", "buckets": {"sizes": [[24, 40], [40, 24]]}, "batch": batch}
    dataset = {"source": source, "pipeline": recipe}
    config = config_of({**dataset, "cache": {"size": "20MB"}})
    with running_server(config, tmp_path, workers=2) as server:
        with RemoteLoader(server.address, batch_size=2) as loader:
            assert by_position(loader) == by_position(loader) == served(dataset, batch_size=2)
            shapes = {(*batch["x"].shape[2:], *batch["size"][1].tolist()) for batch in loader}
        libraries = [region.path for worker in server.workers() for region in worker.memory_maps()]
    assert shapes == {(24, 40, 24, 40), (40, 24, 40, 24)}
    assert any("numpy" in path for path in libraries) and not any("libtorch" in path for path in libraries)


def test_a_pair_that_disagrees_is_a_bad_record_by_name(tmp_path):
    image = encoded(photo(16, 16), "PNG")
    samples = [(f"{n}", {"png": image, "mask.png": image}) for n in range(7)]
    samples.append(("odd", {"png": image, "mask.png": encoded(photo(16, 12), "PNG")}))
    batch = {
        "x": {"image": "image", "steps": [{"center_crop": 8}]},
        "y": {"image": "mask.png", "follows": "x"},
    }
    dataset = {
        "source": {"type": "webdataset", "shards": write_shard(tmp_path / "0.tar", samples)},
        "pipeline": {"type": "recipe", "batch": batch},
        "on_error": "raise",
    }
    with pytest.raises(LoaderError, match=r"0\.tar/odd is bad: y has .* aspect ratios disagree"):
        served(dataset)


def test_a_field_that_the_source_lacks_is_refused_at_startup(source):
    batch = {"x": {"image": "image", "steps": [{"center_crop": 8}]}, "y": {"image": "dept", "follows": "x"}}
    with pytest.raises(BatchServerError, match=r"no dept field[\s\S]*batch\.y"):
        served({"source": source, "pipeline": {"type": "recipe", "batch": batch}})


def test_narrow_floats_of_views_and_patches(source):
    steps = [{"random_crop": 16}, {"normalize": {"mean": [0.1, 0.2, 0.3], "std": [0.3, 0.2, 0.1]}}]
    batch = {
        "views": {"image": "image", "views": 2, "steps": steps},
        "patches": {"image": "image", "steps": [*steps, {"patchify": 4}]},
    }
    config = config_of({"source": source, "pipeline": {"type": "recipe", "batch": batch}})
    with (
        LocalLoader(config, batch_size=2) as wide,
        LocalLoader(config, batch_size=2, float_dtype=torch.bfloat16) as narrow,
    ):
        expected = next(iter(wide))
        for key, value in next(iter(narrow)).items():
            assert np.array_equal(value.float(), expected[key].bfloat16().float())
