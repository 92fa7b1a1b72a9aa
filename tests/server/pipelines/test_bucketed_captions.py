import json
import shutil
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from batchserver.core.errors import ConfigError
from batchserver.pipelines.models.encoders import TextEncoder, Vae
from batchserver.pipelines.models.encoding_cache import EncodingCache
from support import plain_pipelines as plain
from support.images import jpeg_bytes
from support.pipeline_checks import batch_of, layout, pipeline, record
from support.tiny_models import write_text_encoder, write_tokenizer, write_vae

WIDE = jpeg_bytes(150, 60)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Laid out as a Stable Diffusion checkpoint is."""
    root = tmp_path_factory.mktemp("models")
    write_vae(root / "vae")
    write_text_encoder(root / "text_encoder")
    write_tokenizer(root / "tokenizer")
    return root


@pytest.fixture
def bucketed(tmp_path):
    def make(template=b"[filewords]", **keys):
        path = tmp_path / f"template-{len(list(tmp_path.iterdir()))}.txt"
        path.write_bytes(template)
        defaults = {"width": 128, "height": 128, "encoding_cache_dir": str(tmp_path / "encodings")}
        return pipeline("bucketed_captions", fidelity="exact", template_file=str(path), **defaults | keys)

    return make


def item(caption="a cat", name="cat.jpg", data=WIDE):
    return record({"image": data, "txt": caption.encode()}, name, filename=name)


def count_calls(monkeypatch, kind, method):
    calls, original = [], getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.mark.parametrize(
    ("size", "bucket"),
    [
        ((1000, 600), (512, 320)),
        ((500, 333), (512, 384)),
        ((1024, 770), (512, 448)),
        ((30, 30), (512, 512)),
        ((2, 5000), (64, 512)),
    ],
)
def test_buckets(bucketed, size, bucket):
    assert bucketed(width=512, height=512).bucket({"width": size[0], "height": size[1]}) == bucket


def test_one_lanczos_resize_and_no_flip(bucketed):
    batch = batch_of(bucketed(), [item()] * 6)
    assert layout(batch) == {
        "pixel_values": (np.float32, 6, 3, 64, 128),
        "cond_text": (str, 6),
        "filename": (str, 6),
        "cond": (type(None), 6),
    }
    assert (batch["pixel_values"] == plain.signed(plain.fitted(plain.rgb(WIDE), 128, 128)).numpy()).all()
    assert batch["filename"] == ["cat.jpg"] * 6


def test_the_name_is_replaced_before_the_words(bucketed):
    made = bucketed(b"[name], [filewords] by [name]", placeholder_token="<x>", trim_captions=False)
    assert batch_of(made, [item(" a, [name] ,b\r\n")])["cond_text"] == ["<x>,  a, [name] ,b\n by <x>"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_template_file_reads_alike_however_it_was_saved(bucketed, encoding, newline):
    saved = newline.join(["", " un café [name] ", " ", "b", ""]).encode(encoding)
    assert bucketed(saved).identity() == bucketed("un café [name]\nb".encode()).identity()
    assert bucketed(saved).identity() != bucketed(b"b").identity()


@pytest.mark.parametrize(
    ("template", "message"), [(b"\n \n", "is empty"), ("un café noir".encode("cp1252"), "line 1 .*UTF-8")]
)
def test_a_template_file_that_cannot_be_used_is_named(bucketed, template, message):
    with pytest.raises(ConfigError, match=rf"template-0\.txt.*{message}"):
        bucketed(template).open()


def test_without_tag_options_each_image_keeps_one_uniformly_drawn_line(bucketed):
    made, records = bucketed(b"a\n\nb\nc\n", width=64), [item(name=f"{i}.jpg") for i in range(150)]
    prompts = batch_of(made, records)["cond_text"]
    assert batch_of(made, records[::-1], epoch=3)["cond_text"] == prompts[::-1]
    assert sorted(set(prompts)) == ["a", "b", "c"]
    assert min(Counter(prompts).values()) > 30


def test_shuffled_tags_and_their_line_are_drawn_at_each_visit(bucketed):
    made = bucketed(b"1 [filewords]\n2 [filewords]", shuffle_tags=True, width=64)
    prompts = batch_of(made, [item("a, b")] * 60)["cond_text"]
    assert set(prompts) == {"1 a, b", "1  b,a", "2 a, b", "2  b,a"}


def test_tags_are_dropped_one_by_one(bucketed):
    prompts = batch_of(bucketed(tag_drop_out=0.25, width=64), [item("a,b")] * 320)["cond_text"]
    counts = [prompts.count(prompt) for prompt in ("a,b", "a", "b", "")]
    assert stats.chisquare(counts, [180, 60, 60, 20]).pvalue > 0.001


def test_the_deterministic_latent_is_the_scaled_mean(bucketed, tmp_path):
    vae = write_vae(tmp_path / "vae", scaling_factor=0.5)
    batch = batch_of(bucketed(vae=str(vae), latent_sampling_method="deterministic"), [item()])
    posterior, _ = plain.posterior(vae, plain.fitted(plain.rgb(WIDE), 128, 128))
    assert layout(batch)["latent_sample"] == (np.float32, 1, 4, 8, 16)
    assert "pixel_values" not in batch
    np.testing.assert_allclose(batch["latent_sample"], 0.5 * posterior.mean, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "floor", "fresh"),
    [
        ({"latent_sampling_std": 9}, 0, False),
        ({"latent_sampling_method": "random"}, 0, True),
        ({"latent_sampling_method": "random", "latent_sampling_std": 1.1}, 1.1, True),
    ],
)
def test_latents_are_drawn_from_the_posterior(bucketed, models, keys, floor, fresh):
    made, records = bucketed(vae=str(models / "vae"), **keys), [item(name=f"{i}.jpg") for i in range(40)]
    first, second = (batch_of(made, records, epoch=epoch)["latent_sample"] for epoch in (0, 1))
    posterior, scale = plain.posterior(models / "vae", plain.fitted(plain.rgb(WIDE), 128, 128))
    noise = (first / scale - posterior.mean.numpy()) / posterior.std.clamp(min=floor).numpy()
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    assert np.array_equal(first, second) != fresh


def test_an_image_is_encoded_once_for_each_model_and_size(bucketed, models, tmp_path, monkeypatch):
    calls = count_calls(monkeypatch, Vae, "moments")

    def latents(vae, data=WIDE, **keys):
        return batch_of(bucketed(vae=str(vae), **keys), [item(data=data)] * 2)["latent_sample"].tobytes()

    cold = latents(models / "vae")
    moved = shutil.copytree(models / "vae", tmp_path / "moved")
    assert (latents(moved), len(calls)) == (cold, 1)
    assert latents(moved, jpeg_bytes(150, 60, seed=1)) != cold
    assert latents(moved, width=64) != cold
    assert latents(write_vae(moved, seed=1)) != cold
    assert len(calls) == 4


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, caplog):
    cache = EncodingCache(tmp_path / "cache")
    cache.get(b"key", lambda: np.ones(3))
    (entry,) = (tmp_path / "cache").glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-1] + b"!")
    assert cache.get(b"key", lambda: np.zeros(3)).tolist() == [0, 0, 0]
    assert cache.get(b"key", lambda: np.ones(3)).tolist() == [0, 0, 0]

    blocked = EncodingCache(entry)
    assert [blocked.get(b"key", lambda: np.ones(1)).item() for _ in range(2)] == [1, 1]
    assert caplog.text.count("cannot store encodings") == 1


def test_fixed_prompts_are_embedded_once(bucketed, models, monkeypatch):
    calls = count_calls(monkeypatch, TextEncoder, "embedding")
    encoder = {"path": str(models), "subfolder": "text_encoder"}
    made = bucketed(text_encoder=encoder, include_cond=True, caption_dropout=0.5)
    batch = batch_of(made, [item("a red cat")] * 10)
    assert (set(batch["cond_text"]), len(calls)) == ({"a red cat", ""}, 2)
    for text in ("a red cat", ""):
        expected = plain.clip_embedding(models / "text_encoder", models / "tokenizer", text)
        np.testing.assert_allclose(batch["cond"][batch["cond_text"].index(text)], expected, atol=1e-5)


def test_changing_prompts_are_not_embedded(bucketed, models):
    made = bucketed(text_encoder=str(models / "text_encoder"), include_cond=True, shuffle_tags=True)
    assert batch_of(made, [item()])["cond"] == [None]


def test_models_count_by_their_content_not_their_place(bucketed, models, tmp_path):
    def identity(root):
        encoder = {"path": str(root), "subfolder": "text_encoder"}
        keys = {"text_encoder": encoder, "include_cond": True, "encoding_cache_dir": str(root)}
        return bucketed(vae=str(root / "vae"), **keys).identity()

    moved = shutil.copytree(models, tmp_path / "moved")
    assert identity(moved) == identity(models)
    write_text_encoder(moved / "text_encoder", seed=1)
    assert identity(moved) != identity(models)


def test_models_that_cannot_be_used_are_named(bucketed, models, tmp_path):
    def altered(name, **changes):
        folder = shutil.copytree(models / "vae", tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    cut = altered("cut")
    (cut / "diffusion_pytorch_model.safetensors").write_bytes(b"version https://git-lfs")
    for folder, message in (
        (models, "set its path and subfolder"),
        (altered("unet", _class_name="UNet2DModel"), "holds a UNet2DModel, not an AutoencoderKL"),
        (altered("deeper", layers_per_block=2), "has no weights for"),
        (cut, "cannot load the VAE .*cut"),
    ):
        with pytest.raises(ConfigError, match=message):
            bucketed(vae=str(folder)).open()


def test_require_captions_matters_only_if_no_template_uses_the_caption(bucketed):
    unused, required = bucketed(b"[name]"), bucketed(b"[name]", require_captions=True)
    assert "txt" not in unused.needs().asked()
    assert required.needs() == bucketed().needs()
    assert unused.identity() == {**required.identity(), "require_captions": False}
    assert "require_captions" not in required.identity()
    assert bucketed(require_captions=True).identity() == bucketed().identity()
