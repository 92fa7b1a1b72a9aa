"""The comparison runs, its baseline is the real work, and it refuses a loader that does less."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from benchmarks.compare import clips, data, lineup, plain, plain_pyramid, report, saved, targets
from benchmarks.compare.checks import check_work
from benchmarks.compare.job import CLIP_FRAMES, Job
from benchmarks.compare.results import Results, Row
from support.images import write_image_folder

REPOSITORY = Path(__file__).resolve().parents[2]


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux, 2 cores"
)
def test_a_short_run_writes_tables_and_a_chart(tmp_path):
    images, output = write_image_folder(tmp_path / "images", 6, 1), tmp_path / "output"
    command = [sys.executable, "-m", "benchmarks.compare", "--images", images, "--output", output]
    options = ["--only", "sdxl-shards", "--repeats", "1", "--seconds", "0.3"]
    done = subprocess.run([*command, *options], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    rows = json.loads((output / "results.json").read_text())["rows"]
    assert {row["name"]: row["problem"] for row in rows} == {"batchserver": None, "webdataset": None}
    for row in rows:
        (turn,) = row["turns"]
        assert turn["samples"] >= 64
        assert turn["cpu"] > turn["trainer_cpu"] > 0  # the workers are counted too
    target = next(
        line for line in (output / "results.md").read_text().splitlines() if "`sdxl` against" in line
    )
    assert "not measured" not in target
    assert "webdataset" in (output / "chart.svg").read_text()


def test_the_baseline_pyramid_is_the_original_loaders(shared):
    reference = np.load(shared / "reference/pyramid_batch.npz")
    stages, steps = torch.tensor(reference["in_stage"]), torch.tensor(reference["in_timestep_index"])
    images = torch.tensor(reference["in_images"]).permute(0, 3, 1, 2) / 127.5 - 1
    noises = (
        torch.stack([torch.tensor(reference[f"in_noise_{n}"]) for n in range(6) if stages[n] == stage])
        for stage in (3, 2, 1, 0)
    )
    batch = plain_pyramid.pack(images, reference["in_labels"], stages, steps, lambda _: next(noises))
    for key in reference:
        if not key.startswith("in_"):
            np.testing.assert_allclose(np.asarray(batch[key]), reference[key], atol=1e-4, err_msg=key)


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    data.lay_out(data.find_jpegs(write_image_folder(folder / "given", 32, 1)), folder, epoch=32)
    return folder


def plain_batch(job, step=None, replacement=None):
    torch.manual_seed(0)
    transform = plain.image_transform(job.workload)
    if replacement:
        transform.transforms[step] = replacement
    samples = [(transform(Image.open(path)), label) for path, label in job.files()]
    return plain.collate_function(job.workload)(samples)


@pytest.mark.parametrize("workload", ["pyramid", "resize-crop-flip", "random-resized-crop"])
def test_the_plain_workloads_pass_the_check(laid_out, workload):
    job = Job(workload, laid_out)
    check_work(job, [plain_batch(job)])


@pytest.mark.parametrize(
    ("step", "replacement", "complaint"),
    [
        (0, transforms.Resize(512), "levels away"),
        (1, transforms.CenterCrop(256), "not random"),
        (2, transforms.RandomHorizontalFlip(0), "0% of the images are flipped"),
    ],
)
def test_other_work_is_refused(laid_out, step, replacement, complaint):
    job = Job("resize-crop-flip", laid_out)
    with pytest.raises(ValueError, match=complaint):
        check_work(job, [plain_batch(job, step, replacement)])


@pytest.mark.parametrize(
    ("step", "replacement", "complaint"),
    [
        (0, v2.Resize((224, 224)), "unlike torchvision's"),
        (1, v2.RandomHorizontalFlip(0), "0% of the images are flipped"),
        (1, v2.RandomInvert(1), "levels away"),
    ],
)
def test_other_resized_crops_are_refused(laid_out, step, replacement, complaint):
    job = Job("random-resized-crop", laid_out)
    with pytest.raises(ValueError, match=complaint):
        check_work(job, [plain_batch(job, step, replacement)])


def test_a_clip_of_other_frames_is_refused(tmp_path):
    job = Job("video", tmp_path)
    # Each frame is two levels brighter than the last.
    frames = (
        torch.arange(0, 2 * CLIP_FRAMES + 2, 2, dtype=torch.uint8).view(1, -1, 1, 1).expand(3, -1, 16, 16)
    )
    first = frames[:, :-1]
    np.save(job.reference_clip, first[..., :: clips.STRIDE, :: clips.STRIDE].numpy())

    assert clips.check_clip(job, first / 127.5 - 1) < 0.01
    with pytest.raises(ValueError, match="most like the file's"):
        clips.check_clip(job, frames[:, 1:])
    with pytest.raises(ValueError, match="levels away"):
        clips.check_clip(job, first + 100)


def test_a_pyramid_with_other_noise_is_refused(laid_out, monkeypatch):
    job = Job("pyramid", laid_out)
    monkeypatch.setattr(torch, "randn_like", lambda like: 0.9 * torch.randn(like.shape))
    with pytest.raises(ValueError, match="the noise has"):
        check_work(job, [plain_batch(job)])


def row(workload, name, cpu, trainer_cpu=0.5):
    """A thousand samples in each turn, for these CPU-seconds."""
    turn = {"samples": 1000, "seconds": 1, "trainer_cpu": trainer_cpu, "machine_cpu": 0}
    return Row(workload, name, name, "local", turns=[{**turn, "cpu": each} for each in cpu])


def test_targets_are_judged_within_each_round():
    rows = [row("pyramid", "batchserver", [4, 6, 3]), row("pyramid", "dataloader", [20, 24, 18])]
    rows += [row("video", "batchserver", [2, 4, 1]), row("video", "decord", [3, 4, 4])]
    rows += [row("video", "torchcodec", [4, 8, 2]), row("video", "torchcodec-torchvision", [9, 9, 9])]
    text = report.markdown(Results("A machine", "Some images", rows))
    assert "Pyramid, served, against DataLoader | 4.50x | 5.00x | 4.00x to 6.00x | met |" in text
    assert "17 MB batch | under 4.0 ms | 16.0 ms | 16.0 ms to 16.0 ms | **missed** |" in text
    assert "torchcodec and decord | 1.30x | 1.50x | 1.00x to 2.00x | met |" in text
    assert "by `LocalLoader` | 6.00x |  |  | not measured |" in text


@pytest.mark.parametrize("group", targets.GROUPS)
def test_every_row_that_a_target_needs_is_in_the_lineup(group):
    assert targets.rows_needed(group) <= {(entry.workload, entry.name) for entry in lineup.LINEUP}


def test_saved_runs_are_combined_by_whole_workloads(tmp_path, capsys):
    def saved_run(name, machine, *rows):
        (tmp_path / name).mkdir()
        saved.save(Results(machine, "Some images", list(rows)), tmp_path / name)
        return str(tmp_path / name)

    first = saved_run("1", "A machine", row("pyramid", "dataloader", [10]), row("parquet", "datasets", [8]))
    second = saved_run("2", "A machine", row("pyramid", "batchserver", [4]))
    output = ["--output", str(tmp_path / "both")]
    saved.main([first, second, *output])
    text = (tmp_path / "both/results.md").read_text()
    assert "| batchserver | 250 |" in text and "| datasets | 125 |" in text
    assert "| dataloader |" not in text
    assert "datasets" in (tmp_path / "both/chart.svg").read_text()

    with pytest.raises(SystemExit):
        saved.main([first, saved_run("3", "Another machine"), *output])
    assert "differ in their machine" in capsys.readouterr().err
