"""Video entries, from files to tensors. Expected frames are from a plain decode, and from torchvision."""

import io
import math
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from batchclient import LoaderError, RemoteLoader
from batchserver import LocalLoader, cli
from batchserver.core.errors import ConfigError
from support.images import encoded
from support.pipeline_checks import find_crop, layout, pipeline, same
from support.servers import running_server, write_config
from support.shards import write_shard
from support.toys import config_of
from support.videos import audio_only, numbered_frame, numbers, plain_decode, video_bytes

STILL = 999
FILES = {
    "long.mp4": video_bytes(48),
    "short.mp4": video_bytes(7, first_number=100),
    "turned.mp4": video_bytes(24, rotation=90, first_number=200),
    "uneven.webm": video_bytes(container="webm", times=[0, 1, 2, 6, 7, 12, 13, 14, 20], first_number=300),
    "still.png": encoded(numbered_frame(STILL, 64, 48), "PNG"),
}
WHOLE = [{"resize": [48, 64]}]
HALVES = {"normalize": {"mean": 0.5, "std": 0.5}}


def folder(root, files):
    root.mkdir(exist_ok=True)
    for name, data in files.items():
        (root / name).write_bytes(data)
        (root / name).with_suffix(".txt").write_text(name)
    return {"type": "folder", "root": str(root)}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return folder(tmp_path_factory.mktemp("everything"), FILES)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return folder(tmp_path_factory.mktemp("long"), {"long.mp4": FILES["long.mp4"]})


def clips(**keys):
    return {"video": ["video", "image"], "frames": 3, "steps": WHOLE, **keys}


def levels(**keys):
    return clips(dtype="uint8", channels_last=True, **keys)


def dataset(source, batch, recipe=(), **keys):
    pipeline = {"type": "recipe", "batch": batch, **dict(recipe)}
    return config_of({"source": source, "pipeline": pipeline, **keys})


def visits(config, epochs=1):
    """Each sample of these epochs, after its record's stem."""
    found = []
    with LocalLoader(config, batch_size=1) as loader:
        for epoch in range(epochs):
            loader.set_epoch(epoch)
            for batch in loader:
                stem = loader.last_batch.names[0].rpartition("/")[2]
                found.append((stem, {key: value[0] for key, value in batch.items()}))
    return found


def only(config):
    ((_, sample),) = visits(config)
    return sample


def on_show(name, start, count, fps):
    """The numbers of a clip's frames, by a plain decode."""
    times, frames = plain_decode(FILES[name])
    moments = [times[start] + Fraction(place, fps) for place in range(count)]
    # WebM rounds times to milliseconds.
    shown = [max(n for n, time in enumerate(times) if time < moment + 0.001) for moment in moments]
    return numbers([frames[n] for n in shown])


def mean_error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean()


def test_a_clip_is_what_torchvision_makes_of_a_plain_decode(long):
    steps = [{"resize": {"size": 36, "interpolation": "bicubic"}}, {"center_crop": [32, 40]}, HALVES]
    ours = only(dataset(long, {"x": clips(frames=10, steps=steps)}))["x"]
    frames = tv_tensors.Video(np.stack(plain_decode(FILES["long.mp4"])[1][:10])).permute(0, 3, 1, 2)
    transform = v2.Compose(
        [
            v2.Resize(36, v2.InterpolationMode.BICUBIC),
            v2.CenterCrop((32, 40)),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5], [0.5]),
        ]
    )
    assert ours.dtype == torch.float32 and ours.is_contiguous()
    assert mean_error(ours, transform(frames).transpose(0, 1)) * 127.5 < 2


def test_each_record_takes_the_longest_clip_that_it_fills(everything):
    batch = {"x": levels(frames=[9, 1, 5], fps=8), "rate": {"frame_rate": "x"}}
    found = dict(visits(dataset(everything, batch)))
    assert {name: numbers(sample["x"]) for name, sample in found.items()} == {
        "long": on_show("long.mp4", 0, 9, 8),
        "turned": on_show("turned.mp4", 0, 5, 8),
        "uneven": on_show("uneven.webm", 0, 5, 8),
        "still": [STILL],
    }
    assert found["long"]["rate"] == 8 and found["still"]["rate"] == 0


@pytest.mark.parametrize("buckets", [None, {"sizes": [[24, 32], [32, 24]]}])
def test_a_batch_has_one_size_and_length(tmp_path, buckets):
    files = {f"{copy}{name}": data for name, data in FILES.items() for copy in "ab"}
    entry = clips(frames=[1, 8, 30], steps=["fill_bucket" if buckets else {"resize": [24, 32]}])
    config = dataset(folder(tmp_path / "data", files), {"x": entry}, {"buckets": buckets})
    with LocalLoader(config, batch_size=2) as loader:
        shapes = sorted(tuple(batch["x"].shape) for batch in loader)
    turned = (32, 24) if buckets else (24, 32)
    expected = [(1, 24, 32), (8, 24, 32), (8, *turned), (30, 24, 32)]
    assert shapes == [(2, 3, *shape) for shape in expected]


def test_clips_of_one_shape_resume_at_another_batch_size(everything):
    config = dataset(everything, {"x": clips()})
    with LocalLoader(config, batch_size=2) as first, LocalLoader(config, batch_size=1) as second:
        next(iter(first))
        seen = list(first.last_batch.names)
        second.load_state_dict(first.state_dict())
        seen += [second.last_batch.names[0] for _ in second]
    assert sorted(seen) == ["long", "short", "turned", "uneven"]


def test_what_gives_no_clip_is_left_out_and_counted(tmp_path, capsys):
    source = folder(tmp_path / "data", FILES | {"sound.mp4": audio_only()}) | {"max_lost_share": 0.25}
    config = write_config(dataset(source, {"x": clips(frames=9, fps=16)}), tmp_path)
    assert cli.main(["check", "--config", str(config), "--batch-size", "2"]) == 0
    said = capsys.readouterr().out
    assert "train: 3 records" in said
    assert "1 x its video is too short for 9 frames at 16 fps (short)" in said
    assert "1 x it is an image, and `frames` does not include 1 (still)" in said
    assert "audio is not served (sound)" in said


def test_a_random_start_is_any_that_fits_and_is_reported(everything):
    batch = {
        "x": levels(frames=4, start="random", views=2),
        "at": {"start_time": "x"},
        "rate": {"frame_rate": "x"},
    }
    source = {**everything, "exclude": ["long", "turned", "uneven"]}
    starts = []
    for _, sample in visits(dataset(source, batch), epochs=12):
        starts.append([round(time * 24) for time in sample["at"].tolist()])
        for start, view in zip(starts[-1], sample["x"], strict=True):
            assert numbers(view) == list(range(100 + start, 104 + start))
        assert sample["rate"].tolist() == [24, 24]
    assert set(np.ravel(starts)) == {0, 1, 2, 3}
    assert any(first != second for first, second in starts)


@pytest.mark.parametrize(
    ("start", "evaluation", "first"), [("middle", False, 20), ("random", True, 20), ("first", True, 0)]
)
def test_fixed_starts(long, start, evaluation, first):
    batch = {"x": levels(frames=8, start=start), "at": {"start_time": "x"}}
    sample = only(dataset(long, batch, evaluation=evaluation))
    assert numbers(sample["x"]) == list(range(first, first + 8))
    assert sample["at"] == pytest.approx(first / 24)


ALL_STEPS = [
    {"random_crop": {"size": [40, 56], "padding": 3, "padding_mode": "reflect"}},
    "support.recipe_steps:Invert",
    "random_horizontal_flip",
    "random_vertical_flip",
    {"color_jitter": {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}},
    {"gaussian_blur": 3},
    "rand_augment",
    "trivial_augment_wide",
    {"random_resized_crop": 36},
    {"pad": 2},
    {"adm_crop": 32},
    "random_grayscale",
    {"random_solarize": 200},
    "support.recipe_steps:add_noise",
    "random_erasing",
    HALVES,
]


@pytest.mark.parametrize("on_floats", [[], [{"random_erasing": {"value": "random", "p": 1}}]])
def test_each_frame_gets_the_steps_and_draws_that_an_image_would(long, tmp_path, on_floats):
    steps = ALL_STEPS + on_floats
    ours = visits(dataset(long, {"x": clips(steps=steps)}), epochs=3)
    for place, frame in enumerate(only(dataset(long, {"x": levels()}))["x"].numpy()):
        source = folder(tmp_path / f"{place}", {"frame.png": encoded(frame, "PNG")})
        images = visits(dataset(source, {"x": {"image": "image", "steps": steps}}), epochs=3)
        for (_, clip), (_, image) in zip(ours, images, strict=True):
            assert torch.equal(clip["x"][:, place], image["x"])


def test_layouts(everything):
    batch = {
        "floats": clips(frames=5),
        "last": levels(frames=5),
        "first": clips(frames=5, dtype="uint8"),
        "grey": clips(frames=5, dtype="uint8", channels=1),
        "patches": clips(frames=5, dtype="uint8", steps=[*WHOLE, {"patchify": {"size": 16, "frames": 2}}]),
        "size": {"target_size": "last"},
    }
    with LocalLoader(dataset(everything, batch), batch_size=2) as loader:
        got = next(iter(loader))
    last = got["last"]
    assert torch.equal(got["first"], last.permute(0, 4, 1, 2, 3))
    assert torch.equal(got["floats"], got["first"] / 255)
    assert got["grey"].shape == (2, 1, 5, 48, 64)
    assert np.array_equal(got["grey"][1, 0, 4], Image.fromarray(last[1, 4].numpy()).convert("L"))
    assert got["size"].tolist() == [[48, 64]] * 2
    patches = got["patches"].reshape(2, 3, 3, 4, 2, 16, 16, 3)
    assert torch.equal(patches[1, 0, 2, 1], last[1, [0, 0], 32:48, 16:32])
    assert torch.equal(patches[1, 2, 1, 3], last[1, 3:5, 16:32, 48:64])


def test_narrow_floats(long):
    steps = [{"resize": [240, 320]}, {"normalize": {"mean": [0.1, 0.2, 0.3], "std": 0.5}}]
    config = dataset(long, {"x": clips(steps=steps)})
    with LocalLoader(config, batch_size=1, float_dtype=torch.bfloat16) as loader:
        assert torch.equal(next(iter(loader))["x"][0], only(config)["x"].bfloat16())


def test_cut_mix_takes_one_box_from_all_frames(tmp_path):
    samples = [
        (f"{n}", {"mp4": FILES[name], "cls": b"%d" % n}) for n, name in enumerate(["long.mp4", "turned.mp4"])
    ]
    source = {"type": "webdataset", "shards": write_shard(tmp_path / "0.tar", samples)}
    batches = []
    for steps in ([], [{"cut_mix": {"num_classes": 2, "alpha": 100}}]):
        config = dataset(source, {"x": clips(), "labels": {"integer": "cls"}}, {"batch_steps": steps})
        with LocalLoader(config, batch_size=2) as loader:
            batches.append(next(iter(loader))["x"])
    plain, mixed = batches
    box = (plain != mixed).any(0).any(0).any(0)
    assert box.any() and torch.equal(mixed, torch.where(box, plain.flip(0), plain))


@pytest.mark.parametrize(
    "steps",
    [
        [{"resize": [24, 32]}],
        [{"random_resized_crop": 20}],
        [{"center_crop": 40}, "support.recipe_steps:Invert", {"random_resized_crop": 20}],
    ],
)
def test_the_cache_keeps_a_clip_and_changes_no_byte(everything, steps):
    batch = {
        "x": clips(frames=[1, 9], start="middle", steps=steps),
        "same": {"video": ["video", "image"], "follows": "x"},
        "at": {"start_time": "x"},
        "offset": {"crop_offset": "x"},
    }
    with LocalLoader(dataset(everything, batch), batch_size=1) as loader:
        expected = list(loader)
    with LocalLoader(dataset(everything, batch, cache={"size": "20MB"}), batch_size=1) as loader:
        for _ in range(2):
            loader.set_epoch(0)
            assert same(list(loader), expected)
        assert loader.stats()["cache_hits"] == len(expected) == 4


def test_a_clip_with_a_random_start_is_not_cached(long, caplog):
    config = dataset(long, {"x": levels(start="random")}, cache={"size": "20MB"})
    assert len({numbers(sample["x"])[0] for _, sample in visits(config, epochs=4)}) > 1
    assert "caches that stay empty" in caplog.text


def pair(tmp_path, control, start="random", video=FILES["long.mp4"], steps=WHOLE, **keys):
    fields = {"mp4": video, "control.mp4": control}
    source = {"type": "webdataset", "shards": write_shard(tmp_path / "0.tar", [("pair", fields)])}
    follower = {"video": "control.mp4", "follows": "x", "dtype": "uint8", "channels_last": True, **keys}
    batch = {"x": levels(frames=[1, 6], fps=8, start=start, steps=steps), "y": follower}
    return dataset(source, batch, on_error="raise")


@pytest.mark.parametrize("start", ["middle", "random"])
def test_a_control_video_shows_the_same_times(tmp_path, start):
    control = video_bytes(96, width=32, height=24, rate=48, container="webm")
    for _, sample in visits(pair(tmp_path, control, start), epochs=4):
        assert numbers(sample["y"]) == [2 * number for number in numbers(sample["x"])]


def test_a_control_video_has_the_same_geometry_and_its_own_colours(tmp_path):
    steps = [{"random_crop": 30}, "random_horizontal_flip", {"random_solarize": {"threshold": 0, "p": 1}}]
    samples = [sample for _, sample in visits(pair(tmp_path, FILES["long.mp4"], "first", steps=steps), 4)]
    whole = only(pair(tmp_path, FILES["long.mp4"], "first"))["x"]
    assert all(torch.equal(sample["y"], 255 - sample["x"]) for sample in samples)
    places = [{find_crop(*frames) for frames in zip(sample["y"], whole, strict=True)} for sample in samples]
    assert all(len(each) == 1 and None not in each for each in places)
    assert len(set.union(*places)) > 1


def test_an_image_takes_a_clips_geometry(tmp_path):
    first_frame = plain_decode(FILES["long.mp4"])[1][0]
    fields = {"mp4": FILES["long.mp4"], "png": encoded(first_frame, "PNG")}
    source = {"type": "webdataset", "shards": write_shard(tmp_path / "0.tar", [("pair", fields)])}
    batch = {"x": clips(steps=[{"random_crop": 20}]), "reference": {"image": "png", "follows": "x"}}
    for _, sample in visits(dataset(source, batch), epochs=3):
        assert mean_error(sample["x"][:, 0], sample["reference"]) * 255 < 2


def test_a_missing_control_video_can_be_plain(tmp_path):
    config = pair(tmp_path, FILES["long.mp4"], default=7)
    samples = [("pair", {"mp4": FILES["long.mp4"], "control.mp4": FILES["long.mp4"]})]
    write_shard(tmp_path / "0.tar", [*samples, ("alone", {"mp4": FILES["long.mp4"]})])
    control = dict(visits(config))["alone"]["y"]
    assert control.shape == (6, 48, 64, 3) and (control == 7).all()


@pytest.mark.parametrize(
    ("control", "reason"),
    [
        ({"frames": 40}, r"y lasts 1\.667 s and x lasts 2\.000 s"),
        ({"frames": 50, "rate": 25}, "their rates disagree"),
        ({"frames": 48, "height": 64}, "aspect ratios disagree"),
        (None, "one is a video and the other an image"),
    ],
)
def test_a_control_video_that_disagrees_is_a_bad_record(tmp_path, control, reason):
    config = pair(tmp_path, video_bytes(**control) if control else FILES["still.png"], "first")
    with pytest.raises(LoaderError, match=rf"0\.tar/pair is bad: .*{reason}"):
        visits(config)


def test_an_image_is_never_repeated_to_the_length_of_a_video_beside_it(tmp_path):
    source = folder(tmp_path / "data", {"a.mp4": FILES["long.mp4"], "a.png": FILES["still.png"]})
    batch = {"x": clips(video=["image", "video"], frames=[1, 5]), "y": clips()}
    with pytest.raises(LoaderError, match=r"x takes an image, .* name the video's field first"):
        visits(dataset(source, batch, on_error="raise"))


def test_check_all_finds_damage_that_no_clip_reaches(tmp_path, capsys):
    good = FILES["long.mp4"]
    end = good.rindex(b"moov") - 4
    source = folder(
        tmp_path / "data", {"good.mp4": good, "torn.mp4": good[: end - 600] + bytes(600) + good[end:]}
    )
    command = ["check", "--config", str(write_config(dataset(source, {"x": clips()}), tmp_path))]
    assert cli.main([*command, "--batch-size", "2"]) == 0
    assert "torn" not in capsys.readouterr().out
    assert cli.main([*command, "--batch-size", "2", "--all"]) == 1
    assert re.search("torn.*damaged", capsys.readouterr().out)


def test_images_and_videos_in_a_mixture(long, tmp_path):
    (tmp_path / "cats").mkdir()
    (tmp_path / "cats/still.png").write_bytes(FILES["still.png"])
    sources = {"clips": long, "stills": {"type": "image_folder", "root": str(tmp_path)}}
    weighted = {name: {"source": source, "weight": 1} for name, source in sources.items()}
    config = dataset({"type": "mixture", "sources": weighted}, {"x": levels(frames=[1, 3])})
    assert sorted(numbers(sample["x"]) for _, sample in visits(config)) == [[0, 1, 2], [STILL]]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": {"video": "video", "steps": WHOLE}}, "give `frames`"),
        ({"x": clips(frames=[])}, "frames"),
        ({"x": clips(frames=10**6)}, "frames"),
        ({"x": clips(fps=math.inf)}, "fps"),
        ({"x": clips(steps=[])}, "cannot be stacked"),
        ({"x": clips(default=0)}, "only a video that `follows`"),
        ({"x": clips(audio=True)}, "audio is not served"),
        ({"x": clips(), "sound": {"audio": "video"}}, "audio is not served"),
        ({"x": clips(), "y": clips(follows="x")}, "times of x, which it follows; remove `frames`"),
        ({"x": {"image": "image", "steps": WHOLE}, "y": {"video": "video", "follows": "x"}}, "has no times"),
        ({"x": {"image": "image", "steps": WHOLE}, "at": {"start_time": "x"}}, "not a video entry"),
        ({"x": clips(steps=[*WHOLE, {"patchify": {"size": 8, "frames": 4}}])}, "lengths such as 5 and 17"),
        (
            {"x": {"image": "image", "steps": [*WHOLE, {"patchify": {"size": 8, "frames": 4}}]}},
            "for a `video`",
        ),
    ],
)
def test_refused_at_startup(batch, message):
    with pytest.raises(ConfigError, match=message):
        pipeline("recipe", batch=batch)


def test_a_sheet_shows_a_strip_of_frames(long, tmp_path):
    config = write_config(dataset(long, {"x": clips(frames=10, steps=[*WHOLE, HALVES])}), tmp_path)
    path = tmp_path / "sheet.png"
    assert cli.main(["preview", "--config", str(config), "--batch-size", "1", "--output", str(path)]) == 0
    sheet = np.asarray(Image.open(io.BytesIO(path.read_bytes())))
    assert numbers([sheet[56 : 56 + 168, left : left + 224] for left in range(20, 900, 232)]) == [0, 3, 6, 9]


def test_the_wan_preset(tmp_path, monkeypatch):
    files = {"clip.mp4": video_bytes(30, width=104, height=60), "still.png": FILES["still.png"]}
    monkeypatch.setenv("DATA_ROOT", folder(tmp_path / "data", files)["root"])
    with LocalLoader("wan", batch_size=1) as loader:
        batches = {batch["captions"][0]: batch for batch in loader}
    assert layout(batches["clip.mp4"])["pixel_values"] == (torch.float32, 1, 3, 17, 480, 832)
    assert layout(batches["still.png"])["pixel_values"] == (torch.float32, 1, 3, 1, 480, 832)
    assert -1 <= batches["clip.mp4"]["pixel_values"].min() < -0.5


def test_a_server_gives_the_same_clips_and_counts_the_decoder(everything, tmp_path):
    entry = clips(frames=[1, 5], fps=8, start="random", steps=[{"random_resized_crop": 24}, HALVES])
    config = dataset(everything, {"x": entry})
    large = folder(tmp_path / "large", {"large.mp4": video_bytes(1, width=1920, height=1080)})
    config["datasets"]["large"] = dataset(large, {"x": entry})["datasets"]["train"]
    config["server"] = {**config.get("server", {}), "memory": "150MB"}
    with LocalLoader(config, dataset="train", batch_size=1) as loader:
        expected = list(loader)
    with running_server(config, tmp_path, workers=1) as server:
        with RemoteLoader(server.address, dataset="train", batch_size=1) as loader:
            assert same(list(loader), expected)
        with (
            RemoteLoader(server.address, dataset="large", batch_size=1) as loader,
            pytest.raises(LoaderError, match=r"of which \d+ MB to decode a video, and may have a third"),
        ):
            next(iter(loader))
