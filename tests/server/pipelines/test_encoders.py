"""Latents and embeddings against diffusers' own pipelines, and what their correction does to stored keys."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from batchproto import batch_pb2 as pb
from batchserver.config.schema import parse_config
from batchserver.core.errors import ConfigError
from batchserver.datasets.opening import index_dataset, open_dataset, open_index
from batchserver.pipelines.models.encoders import Vae
from batchserver.pipelines.papers.bucketed_captions import BucketedCaptions
from support import plain_pipelines as plain
from support.images import encoded, jpeg_bytes
from support.pipeline_checks import batch_of, record
from support.tiny_models import write_t5, write_tokenizer, write_vae

WIDE = jpeg_bytes(150, 60)
PROMPT = "a red cat"
PER_CHANNEL = {"latents_mean": [-1.5, 1.25, 0.5, 2], "latents_std": [8, 5, 6, 0.5]}


@pytest.fixture
def bucketed(tmp_path):
    """All that a test makes share one cache of encodings."""
    (tmp_path / "template").write_text("[filewords]")

    def make(kind=BucketedCaptions, **keys):
        return kind(
            width=128,
            height=128,
            fidelity="exact",
            template_file=str(tmp_path / "template"),
            latent_sampling_method="deterministic",
            encoding_cache_dir=str(tmp_path / "encodings"),
            **keys,
        )

    return make


def served(made, key, image=WIDE):
    return batch_of(made, [record({"image": image, "txt": PROMPT.encode()})])[key][0]


def vae_at_its_mean(folder):
    """diffusers' pipelines draw a latent, unless `encode` hands them one."""
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained(folder).requires_grad_(False)
    encode = vae.encode
    vae.encode = lambda image: SimpleNamespace(latents=encode(image).latent_dist.mean)
    return vae


def resized():
    return plain.signed(plain.fitted(plain.rgb(WIDE), 128, 128))[None]


def test_a_shifted_latent_is_that_of_flux(bucketed, tmp_path):
    from diffusers import FluxImg2ImgPipeline

    folder = write_vae(tmp_path / "vae", scaling_factor=0.3611, shift_factor=0.1159)
    flux = SimpleNamespace(vae=vae_at_its_mean(folder))
    expected = FluxImg2ImgPipeline._encode_vae_image(flux, resized(), None)
    made = bucketed(vae=str(folder))
    np.testing.assert_allclose(served(made, "latent_sample"), expected[0], atol=1e-5, strict=True)
    assert made.corrections() == ["normalised latents"]


def test_a_latent_with_means_and_deviations_is_that_of_sdxl(bucketed, tmp_path):
    from diffusers import StableDiffusionXLImg2ImgPipeline

    folder = write_vae(tmp_path / "vae", scaling_factor=0.5, **PER_CHANNEL)
    sdxl = SimpleNamespace(vae=vae_at_its_mean(folder))
    expected = StableDiffusionXLImg2ImgPipeline.prepare_latents(
        sdxl, resized(), None, 1, 1, torch.float32, "cpu", add_noise=False
    )
    made = bucketed(vae=str(folder))
    np.testing.assert_allclose(served(made, "latent_sample"), expected[0], atol=1e-5, strict=True)
    assert made.corrections() == ["normalised latents"]


@pytest.mark.parametrize(
    "config",
    [{}, {"shift_factor": 0.0}, {"latents_mean": [0] * 4, "latents_std": [1] * 4}, {"latents_std": [2] * 4}],
)
def test_a_vae_that_only_scales_has_no_correction(bucketed, tmp_path, config):
    assert bucketed(vae=str(write_vae(tmp_path / "vae", **config))).corrections() == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**PER_CHANNEL, "shift_factor": 0.1}, "both a shift_factor and a latents_mean"),
        ({**PER_CHANNEL, "latents_mean": [0, 1]}, "each of its 4 channels"),
        ({**PER_CHANNEL, "latents_std": [1, 1, 0, 1]}, "other than 0"),
    ],
)
def test_a_normalisation_that_makes_no_sense_is_refused(bucketed, tmp_path, config, message):
    with pytest.raises(ConfigError, match=message):
        bucketed(vae=str(write_vae(tmp_path / "vae", **config))).open()


def test_a_correction_does_not_reach_the_index_of_a_subclass_that_filters(bucketed, tmp_path):
    class Filtering(BucketedCaptions):
        def accept(self, metadata):
            return True

    made = bucketed(Filtering, vae=str(write_vae(tmp_path / "vae", shift_factor=0.1)))
    assert made.selection_identity()["vae"].keys() == {"content"}
    assert "normalised" not in json.dumps(made.selection_identity())


def test_a_correction_changes_the_signature_and_nothing_that_a_cursor_holds(bucketed, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/cat.jpg").write_bytes(WIDE)
    (tmp_path / "images/cat.txt").write_text("a cat")
    keys = bucketed(vae=str(write_vae(tmp_path / "vae", shift_factor=0.1))).model_dump(exclude_defaults=True)
    dataset = {
        "source": {"type": "caption_folder", "root": str(tmp_path / "images")},
        "pipeline": {"type": "bucketed_captions", **keys},
    }
    config = parse_config({"server": {"index_dir": str(tmp_path / "index")}, "datasets": {"train": dataset}})

    def described():
        train = config.dataset("train")
        opened = open_dataset(train, index_dataset(train, open_index(config.server)))
        return opened.describe(pb.DescribeRequest(batch_size=1, world_size=1))

    corrected = described()
    monkeypatch.setattr(Vae, "corrections", lambda self: [])
    uncorrected = described()
    assert corrected.signature != uncorrected.signature
    assert (corrected.sources, corrected.order_name) == (uncorrected.sources, uncorrected.order_name)


def test_stored_moments_are_not_used_under_another_background(bucketed, tmp_path):
    vae = str(write_vae(tmp_path / "vae"))
    clear = encoded(Image.new("RGBA", (64, 64)), "PNG")
    white = encoded(Image.new("RGB", (64, 64), "white"), "PNG")
    on_nothing = served(bucketed(vae=vae, background=None), "latent_sample", clear)
    on_white = served(bucketed(vae=vae, background="white"), "latent_sample", clear)
    assert np.array_equal(on_white, served(bucketed(vae=vae), "latent_sample", white))
    assert not np.array_equal(on_white, on_nothing)


@pytest.mark.parametrize(("format", "kept"), [("JPEG", True), ("PNG", True), ("TIFF", False)])
def test_the_first_releases_moments_are_used_unless_it_may_have_misread_the_file(
    bucketed, tmp_path, format, kept
):
    folder = str(write_vae(tmp_path / "vae"))
    image = encoded(Image.new("RGB", (64, 64)), format)
    made = bucketed(vae=folder, exif_transpose=False, background=None, color_profile="ignore")
    released_key = f'["{Vae(path=folder).digest}", 1, "exact", false, 128, 128]'.encode() + image
    made._encodings.get(released_key, lambda: np.zeros((8, 16, 16), np.float32))
    assert served(made, "latent_sample", image).any() != kept


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """A checkpoint without its model_index.json, and the embeddings that two of diffusers' pipelines make."""
    from diffusers import FluxPipeline, PixArtAlphaPipeline
    from transformers import AutoTokenizer, T5EncoderModel

    root = tmp_path_factory.mktemp("checkpoint")
    model = T5EncoderModel.from_pretrained(write_t5(root / "text_encoder_2")).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(root / "tokenizer_2"))
    flux = FluxPipeline(None, None, None, None, model, tokenizer, None)
    pixart = PixArtAlphaPipeline(tokenizer, model, None, None, None)
    unmasked = flux._get_t5_prompt_embeds(PROMPT, max_sequence_length=12, dtype=torch.float32)[0]
    masked = pixart.encode_prompt(PROMPT, do_classifier_free_guidance=False, max_sequence_length=12)[0][0]
    assert not torch.allclose(masked, unmasked, atol=1e-2)
    return SimpleNamespace(root=root, masked=masked, unmasked=unmasked)


@pytest.mark.parametrize(
    ("family", "keys", "masks"),
    [
        ("FluxPipeline", {}, False),
        ("StableDiffusion3Pipeline", {}, False),
        ("PixArtAlphaPipeline", {}, True),
        ("FluxPipeline", {"attention_mask": True}, True),
        (None, {"attention_mask": False}, False),
    ],
)
def test_t5_is_masked_as_its_checkpoints_pipeline_does_it(bucketed, t5, tmp_path, family, keys, masks):
    root = shutil.copytree(t5.root, tmp_path / "checkpoint")
    if family:
        (root / "model_index.json").write_text(json.dumps({"_class_name": family}))

    def embedding(**keys):
        encoder = {"path": str(root), "subfolder": "text_encoder_2", **keys}
        return bucketed(text_encoder=encoder, include_cond=True)

    served(embedding(attention_mask=not masks), "cond")  # The other result is now in the cache.
    made = embedding(**keys)
    np.testing.assert_allclose(served(made, "cond"), t5.masked if masks else t5.unmasked, atol=1e-5)
    assert made.corrections() == ([] if masks else ["unmasked padding"])


def test_t5_without_a_checkpoint_needs_attention_mask(bucketed, t5):
    with pytest.raises(ConfigError, match=r"`attention_mask: false` .* `attention_mask: true`"):
        bucketed(text_encoder={"path": str(t5.root), "subfolder": "text_encoder_2"}, include_cond=True).open()


def test_t5_without_padding_has_no_correction(bucketed, t5):
    tokenizer = {"path": str(t5.root / "tokenizer_2"), "padding": "longest"}
    encoder = {"path": str(t5.root / "text_encoder_2"), "tokenizer": tokenizer}
    made = bucketed(text_encoder=encoder, include_cond=True)
    assert made.corrections() == []
