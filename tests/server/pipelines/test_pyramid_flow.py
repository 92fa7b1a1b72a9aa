import json
from collections import Counter

import numpy as np
import pytest
import torch
from torchvision.transforms import functional as tv

from batchproto.values import Constant
from batchserver.core.draws import BatchScope, Draws, Visit
from batchserver.core.errors import BatchServerError, ConfigError
from batchserver.imaging import Picture
from batchserver.pipelines.image_pipeline import ImagePipeline
from batchserver.pipelines.papers.pyramid.schedule import Schedule
from batchserver.simd.noise import standard_normal
from support import plain_pyramid
from support.images import jpeg_bytes
from support.pipeline_checks import find_crop, pipeline, record, same
from support.plain_pipelines import adm, rgb

FILES = [jpeg_bytes(90 + 23 * n, 200 - 11 * n, seed=n) for n in range(9)]


def pyramid(**keys):
    return pipeline("pyramid_flow", **{"resolution": 64, **keys})


def labelled(data, label=0):
    return record({"image": data, "cls": b"%d" % label})


def samples_of(made, files, prepare=None):
    prepare = prepare or made.prepare
    return [made.sample(prepare(labelled(data, n)), Visit(0, 0, n)) for n, data in enumerate(files)]


def collated(made, samples, epoch=0, offset=0):
    """As the trainer gets it."""
    scope = BatchScope(0, epoch, offset, len(samples))
    batch = made.collate([samples[n] for n in made.arrange(scope)], scope)
    batch = {key: value.data if isinstance(value, Constant) else value for key, value in batch.items()}
    return {key: torch.tensor(v) if isinstance(v, np.ndarray) else v for key, v in batch.items()}


def stage_by_label(made, batch):
    finest = made.resolution // made.patch_size
    halvings = [(finest // grid).bit_length() - 1 for grid in batch["batch_latent_size"].tolist()]
    return {label: made.num_stages - 1 - k for label, k in zip(batch["input_ids"], halvings, strict=True)}


def assert_agree(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            # Diffusers rounds its angles to float32, so its error grows with the position.
            tolerance = 2e-5 if key == "pos_embed" else 2e-6
            torch.testing.assert_close(found[key], value, atol=tolerance, rtol=2e-7, msg=key)
        else:
            assert same(found[key], value), key


def test_the_reference_schedules(shared):
    for expected in json.loads((shared / "reference/values.json").read_text())["schedule"]:
        schedule = Schedule(expected["T"], expected["S"])
        assert [stage.start for stage in schedule.stages] == pytest.approx(expected["a"], abs=1e-12)
        assert [stage.end for stage in schedule.stages] == pytest.approx(expected["b"], abs=1e-12)
        for stage, labels in enumerate(expected["labels_at_0_1_last"]):
            assert [schedule.label(stage, i) for i in (0, 1, expected["T"] - 1)] == pytest.approx(labels)


def test_the_plain_steps_give_the_reference_batch(shared):
    reference = np.load(shared / "reference/pyramid_batch.npz")
    images, labels, stages, indices = (
        reference[f"in_{name}"] for name in ("images", "labels", "stage", "timestep_index")
    )
    noises = [torch.tensor(reference[f"in_noise_{n}"]) for n in range(6)]
    expected = {key: torch.tensor(reference[key]) for key in reference if not key.startswith("in_")}
    expected.update({key: expected[key].tolist() for key in ("input_ids", "seqlen_list_q")})
    expected.update(cumsum_kv_len=None, batch_kv_len=None)
    assert_agree(plain_pyramid.batch(images, labels.tolist(), stages, indices, noises), expected)


@pytest.mark.parametrize(
    ("resolution", "stages", "timesteps", "patch", "head_dim", "size"),
    [
        (256, 4, 1000, 4, 72, 5),
        (64, 4, 1000, 4, 72, 9),
        (64, 4, 1000, 4, 72, 1),
        (32, 1, 1000, 4, 8, 2),
        (80, 3, 700, 4, 16, 3),
        (64, 5, 500, 2, 4, 7),
        (24, 3, 10, 1, 12, 4),
        (36, 2, 2, 3, 64, 4),
        (72, 3, 999, 6, 8, 3),
        (96, 2, 1000, 8, 8, 3),
        (16, 4, 50, 2, 8, 4),
        (10, 1, 50, 5, 8, 2),
        (64, 6, 50, 1, 8, 6),
    ],
)
def test_packing_agrees_with_the_plain_steps(resolution, stages, timesteps, patch, head_dim, size):
    made = pyramid(
        resolution=resolution,
        num_stages=stages,
        num_train_timesteps=timesteps,
        patch_size=patch,
        attention_head_dim=head_dim,
    )
    samples = samples_of(made, FILES[:size])
    batch = collated(made, samples)
    given = stage_by_label(made, batch)
    assert sorted(given.values()) == sorted(slot % stages for slot in range(size))
    noises = []
    for n, sample in enumerate(samples):
        grid = (resolution >> (stages - 1 - given[n])) // patch
        noise = standard_normal(Draws(sample["noise_seed"]), (grid * grid, 3 * patch * patch))
        noises.append(plain_pyramid.untokens(torch.tensor(noise), patch))
    images, indices = ([sample[key] for sample in samples] for key in ("image", "timestep_index"))
    expected = plain_pyramid.batch(
        images, range(size), given, indices, noises, stages, timesteps, patch, head_dim
    )
    assert_agree(batch, expected)


@pytest.mark.parametrize("ratio", [1.125, 1, 1.3])
def test_images_are_crops_of_torchvisions_resize(ratio):
    for data, sample in zip(
        FILES, samples_of(pyramid(fidelity="exact", expand_ratio=ratio), FILES), strict=True
    ):
        resized = tv.resize(rgb(data), round(64 * ratio), tv.InterpolationMode.LANCZOS)
        assert sample["image"].shape == (64, 64, 3)
        assert find_crop(sample["image"], resized)


@pytest.mark.parametrize("keys", [{}, {"center_crop": True}, {"flip": False}, {"evaluation": True}])
def test_a_batch_is_planned_as_each_sample_would_be(keys):
    made = pyramid(**keys)
    prepared = [made.prepare(labelled(data, n)) for n, data in enumerate(FILES)]
    planned = made.plan_all(prepared, [Visit(0, 0, n) for n in range(len(FILES))])
    assert same([{**each, "image": each["image"].pixels()} for each in planned], samples_of(made, FILES))


def test_center_crop_is_the_adm_crop():
    samples = samples_of(pyramid(fidelity="exact", center_crop=True, flip=False), FILES)
    for data, sample in zip(FILES, samples, strict=True):
        assert np.array_equal(sample["image"], adm(rgb(data), 64))


@pytest.mark.parametrize(("keys", "flips"), [({}, 0.5), ({"flip": False}, 0), ({"evaluation": True}, 0)])
def test_one_image_gets_every_crop_flip_and_timestep(keys, flips):
    made = pyramid(resolution=32, fidelity="exact", num_train_timesteps=5, **keys)
    data = jpeg_bytes(40, 36)
    samples = samples_of(made, [data] * 400)
    tops, lefts, flipped = zip(*(find_crop(sample["image"], rgb(data)) for sample in samples), strict=True)
    assert (set(tops), set(lefts)) == (set(range(5)), set(range(9)))
    assert np.mean(flipped) == pytest.approx(flips, rel=0.2)
    counts = Counter(sample["timestep_index"] for sample in samples)
    assert sorted(counts) == list(range(5))
    assert min(counts.values()) > 50


def test_noise_is_independent_between_samples_ranks_and_epochs():
    made = pyramid(center_crop=True, flip=False, fidelity="exact", num_stages=1)
    prepared, image = made.prepare(labelled(FILES[0])), adm(rgb(FILES[0]), 64)
    noises = []
    for epoch in range(3):
        for offset in (0, 4, 8):  # three ranks' first batches
            samples = [made.sample(prepared, Visit(0, epoch, offset + n)) for n in range(4)]
            targets = collated(made, samples, epoch, offset)["target_values"].chunk(4)
            noises += [plain_pyramid.noise_behind(target, image, 0, 1).flatten() for target in targets]
    noises = torch.stack(noises)
    limit = 4.5 / noises.shape[1] ** 0.5
    assert noises.mean(1).abs().max() < limit
    assert (noises.std(1) - 1).abs().max() < limit
    assert (torch.corrcoef(noises) - torch.eye(36)).abs().max() < limit


def materialised(made):
    """`prepare`, by way of what a cache holds."""

    def prepare(record):
        prepared = made.prepare(record)
        return {**prepared, "image": Picture.of(prepared["image"].pixels())}

    return prepare


@pytest.mark.parametrize("fidelity", ["exact", "fast"])
@pytest.mark.parametrize("center_crop", [False, True])
def test_cached_and_fused_batches_have_the_same_bytes(fidelity, center_crop):
    made = pyramid(resolution=96, fidelity=fidelity, center_crop=center_crop)
    files = [*FILES, jpeg_bytes(1001, 903)]
    fused, cached = samples_of(made, files), samples_of(made, files, materialised(made))
    assert same(collated(made, fused), collated(made, cached))


def test_a_users_pipeline_may_resize_after_the_cached_step():
    class Preparing:
        def prepare(self, record):
            return {"image": self.picture(record)}

    class Own(Preparing, ImagePipeline):
        pass

    lazy = Own().settle_prepared(Own().prepare(labelled(jpeg_bytes(900, 800))))["image"]
    cached = Picture.of(lazy.pixels())
    assert np.array_equal(*(picture.resized(96, 96, "bicubic").pixels() for picture in (lazy, cached)))


def test_every_place_in_the_batch_gets_every_stage():
    made = pyramid()
    finest = Counter(made.arrange(BatchScope(0, 0, 4 * step, 4))[0] for step in range(800))
    assert sorted(finest) == [0, 1, 2, 3]
    assert min(finest.values()) > 150


@pytest.mark.parametrize(("size", "ranks"), [(1, 4), (2, 2), (3, 1), (6, 2)])
def test_rotating_stages_are_even_over_all_ranks_and_reach_each_rank(size, ranks):
    made = pyramid(resolution=32)
    samples = samples_of(made, FILES[:size])
    seen = [Counter() for _ in range(ranks)]
    for number in range(48 * ranks):
        seen[number % ranks].update(stage_by_label(made, collated(made, samples, 0, number * size)).values())
    assert sum(seen, Counter()) == dict.fromkeys(range(4), 12 * ranks * size)
    assert all(len(counts) == 4 for counts in seen)


def test_a_balanced_batch_is_not_rotated_by_default():
    for offset in range(0, 64, 8):
        scope = BatchScope(0, 0, offset, 8)
        assert pyramid().arrange(scope) == pyramid(rotate_stages=False).arrange(scope)


def test_the_rotary_table_is_one_constant_for_all_full_batches():
    made = pyramid()
    samples = samples_of(made, FILES[:4])
    first, second = (made.collate(samples, BatchScope(0, 0, offset, 4))["pos_embed"] for offset in (0, 4))
    assert isinstance(first, Constant)
    assert first is second


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"resolution": 100}, "multiple of 32, such as 128, not 100"),
        ({"resolution": 8, "patch_size": 1}, "multiple of 16"),
        ({"expand_ratio": 0.9}, "pipeline.expand_ratio"),
        ({"attention_head_dim": 70}, "pipeline.attention_head_dim.*multiple of 4"),
        ({"num_train_timesteps": 3}, "at least num_stages"),
        ({"resolution": 16384}, "over max_image_pixels"),
        ({"fidelity": "best"}, "'fast' or 'exact'"),
        ({"centre_crop": True}, "did you mean 'center_crop'"),
    ],
)
def test_config_errors(keys, message):
    with pytest.raises(ConfigError, match=message):
        pyramid(**keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda sample: {**sample, "image": sample["image"][:32]}, "keep the image at 64 x 64"),
        (lambda sample: {**sample, "image": sample["image"] / 255}, "not float64"),
        (lambda sample: {"image": sample["image"]}, "'label' entry"),
        (lambda sample: None, "must return the sample's dict"),
    ],
)
def test_a_map_that_spoils_the_sample_is_told_how(change, message):
    made = pyramid()
    with pytest.raises(BatchServerError, match=message):
        collated(made, [change(sample) for sample in samples_of(made, FILES[:1])])


@pytest.mark.parametrize("rotate_stages", [False, True, "auto"])
@pytest.mark.parametrize("size", [1, 4, 7])
def test_batch_bytes_is_the_largest_batch(size, rotate_stages):
    made = pyramid(resolution=32, rotate_stages=rotate_stages)
    samples = samples_of(made, FILES[:size])
    batches = [collated(made, samples, offset=step * size) for step in range(8)]
    sizes = [sum(v.nbytes for v in batch.values() if isinstance(v, torch.Tensor)) for batch in batches]
    assert made.batch_bytes(size) == max(sizes)
