"""The pyramid from files on disk to a trainer, through a real server."""

import itertools

import pytest
import torch
from PIL import Image

from batchclient import RemoteLoader
from support import plain_pyramid
from support.images import encoded, jpeg_bytes, photo
from support.pipeline_checks import same
from support.plain_pipelines import adm, rgb
from support.servers import running_server

PHOTO = Image.fromarray(photo(150, 100, seed=9))
GOOD = [
    *(jpeg_bytes(100 + 40 * n, 300 - 30 * n, seed=n) for n in range(5)),
    encoded(PHOTO.convert("CMYK"), "JPEG"),
    encoded(PHOTO.convert("L"), "JPEG"),
    encoded(PHOTO.quantize(64), "PNG"),
]
BAD = [b"", GOOD[0][:-200], b"<html>Not found</html>", b"P6 60000 60000 255\n"]


def folder(root, files):
    """One class for each file, so that a label tells which it is."""
    for label, data in enumerate(files):
        (root / f"{label:02}").mkdir(parents=True)
        (root / f"{label:02}/image.JPEG").write_bytes(data)
    return {"type": "image_folder", "root": str(root)}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    root = tmp_path_factory.mktemp("pyramid")
    good, mixed = folder(root / "good", GOOD), folder(root / "mixed", GOOD + BAD)
    pipeline = {"type": "pyramid_flow", "resolution": 64}
    fixed = {**pipeline, "center_crop": True, "flip": False, "fidelity": "exact"}
    datasets = {
        "fixed": {"source": good, "pipeline": fixed},
        "uncached": {"source": mixed, "pipeline": pipeline},
        "cached": {"source": mixed, "pipeline": pipeline, "cache": {"size": "16MB"}},
    }
    with running_server({"datasets": datasets}, root, workers=1) as server:
        yield server.address


def test_batches_are_the_plain_ones_with_independent_noise(address):
    images, finest = [adm(rgb(data), 64) for data in GOOD], []
    _, _, _, stage_labels = plain_pyramid.schedule(1000, 4)
    stages = [3, 2, 1, 0]
    for rank, epoch in itertools.product(range(2), range(2)):
        with RemoteLoader(address, dataset="fixed", batch_size=4, rank=rank, world_size=2) as loader:
            loader.set_epoch(epoch)
            (batch,) = loader
        # The draws follow from the labels and the targets, and must then explain the inputs.
        chosen = [images[label] for label in batch["input_ids"]]
        targets = batch["target_values"].split(batch["seqlen_list_q"])
        noises = list(map(plain_pyramid.noise_behind, targets, chosen, stages))
        indices = [
            (stage_labels[s] - t).abs().argmin() for s, t in zip(stages, batch["timesteps"], strict=True)
        ]
        expected = plain_pyramid.batch(chosen, batch["input_ids"], stages, indices, noises)
        torch.testing.assert_close(batch, expected, atol=2e-5, rtol=2e-7)
        finest.append(noises[0].flatten())
    noises = torch.stack(finest)
    limit = 4.5 / noises.shape[1] ** 0.5
    assert noises.mean(1).abs().max() < limit
    assert (torch.cov(noises) - torch.eye(4)).abs().max() < 1.5 * limit


@pytest.mark.filterwarnings("ignore")
def test_bad_files_are_substituted_alike_with_and_without_the_cache(address):
    runs = {}
    for dataset in ("uncached", "cached"):
        with RemoteLoader(address, dataset=dataset, batch_size=4, max_bad_share=1) as loader:
            runs[dataset], bad = [], set()
            for batch in itertools.chain(loader, loader):
                runs[dataset].append(batch)
                bad.update(substitution.name for substitution in loader.last_batch.substitutions)
            assert (loader.stats()["cache_hits"] > 0) == (dataset == "cached")
        assert bad == {f"{label:02}/image.JPEG" for label in range(8, 12)}
    assert len(runs["cached"]) == 6
    assert same(runs["cached"], runs["uncached"])
    assert {label for batch in runs["cached"] for label in batch["input_ids"]} == set(range(8))
