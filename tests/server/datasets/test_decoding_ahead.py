"""Decoding a run of JPEGs between `prepare` and `sample` must show in nothing but the speed."""

from contextlib import closing

import pytest
import torch
from PIL import Image

from batchserver.cli.options import open_catalog
from batchserver.config.files import load_config
from batchserver.datasets.batches import building
from batchserver.imaging.decode import EncodedImage
from batchserver.local import as_trained
from support.images import encoded, jpeg_bytes, photo
from support.observing import Recorder
from support.toys import config_of

CROP = {"image": "image", "steps": [{"resize": 20}, {"random_crop": 16}]}
RECIPE = {"type": "recipe", "batch": {"image": CROP}}


def dataset_of(root, files, pipeline):
    (root / "a").mkdir()
    for number, content in enumerate(files):
        (root / "a" / f"{number:03}.jpg").write_bytes(content)
    return config_of({"source": {"type": "image_folder", "root": str(root)}, "pipeline": pipeline})


@pytest.mark.parametrize("pipeline", [RECIPE, {"type": "class_conditional", "image_size": 16}])
def test_the_same_bytes_substitutes_and_warnings_as_a_record_at_a_time(tmp_path, monkeypatch, pipeline):
    files = [jpeg_bytes(40 + seed, 40, seed) for seed in range(12)]
    turned = Image.Exif()
    turned[0x0112] = 6
    files[1] = encoded(photo(48, 40), "JPEG", exif=turned)
    files[3] = files[3][:-200]
    files[4] = b"no image"
    files[6] = encoded(photo(40, 40)[..., 0], "JPEG", progressive=True)
    files[8] = encoded(Image.new("RGBA", (40, 40), (9, 8, 7, 6)), "PNG")
    # libjpeg-turbo warns of these stray bytes, so Pillow decodes the file.
    files[10] = files[10][:-2] + b"\1" * 40 + files[10][-2:]
    config = dataset_of(tmp_path, files, pipeline)

    def served():
        with closing(open_catalog(load_config(config), ["train"])) as catalog:
            dataset = catalog.find("train")
            built = dataset.build(dataset.fetch_records("", range(12)))
        return as_trained(built)[0], built.header

    batch, header = served()
    monkeypatch.setattr(building, "_MAX_IMAGE_BYTES", 0)
    expected_batch, expected_header = served()
    assert header == expected_header
    assert {each.name for each in header.substitutions} == {b"a/003.jpg", b"a/004.jpg"}
    tensors = [key for key, value in batch.items() if torch.is_tensor(value)]
    assert tensors and all(torch.equal(batch[key], expected_batch[key]) for key in tensors)


@pytest.mark.parametrize(("run_bytes", "longest_run"), [(3 * 24 * 24 * 5, 5), (1 << 30, 32)])
def test_runs_are_bounded_and_a_crash_would_name_its_record(tmp_path, monkeypatch, run_bytes, longest_run):
    files = [jpeg_bytes(24, 24, seed) for seed in range(40)]
    config = load_config(dataset_of(tmp_path, files, RECIPE))
    observer = Recorder()
    decoded = []
    waiting = []
    decode_ahead = EncodedImage.decode_ahead

    def watched(image):
        assert observer.events[-1] == f"computing a/{files.index(image._data):03}.jpg"
        decode_ahead(image)
        decoded.append(image)
        waiting.append(sum(each._decoded_ahead is not None for each in decoded))

    monkeypatch.setattr(EncodedImage, "decode_ahead", watched)
    monkeypatch.setattr(building, "RUN_BYTES", run_bytes)
    with closing(open_catalog(config, ["train"])) as catalog:
        dataset = catalog.find("train")
        dataset.build(dataset.fetch_records("", range(40)), observer)
    assert (len(decoded), max(waiting)) == (40, longest_run)
