"""`vae` and `text_encoder` in recipes. Expected values come from diffusers and transformers.

A latent is compared with what the VAE makes of the pixels that the same recipe serves without it.
"""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from batchserver import LocalLoader
from batchserver.config.files import load_config
from batchserver.core.errors import ConfigError
from batchserver.pipelines.models.group import Models
from support.images import encoded, photo
from support.pipeline_checks import pipeline
from support.preparing import prepare, run, with_copy
from support.servers import write_config
from support.tiny_models import VOCABULARY, write_t5, write_text_encoder, write_tokenizer, write_vae
from support.toys import config_of
from support.videos import video_bytes

CAPTIONS = [["a red cat", "a dog", "number 1"], ["the blue picture of a cat"], [""], ["a photo", "2"]]
SIGNED = {"normalize": {"mean": 0.5, "std": 0.5}}
SQUARE = [{"resize": 32}, {"center_crop": 32}]
FLIP = "random_horizontal_flip"
PER_CHANNEL = {"latents_mean": [-1.5, 1.25, 0.5, 2], "latents_std": [8, 5, 6, 0.5]}


def saved(model, folder):
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def load(kind, folder, **options):
    return kind.from_pretrained(folder, **options).requires_grad_(False)


def write_data(root):
    root.mkdir()
    for number, captions in enumerate(CAPTIONS):
        (root / f"{number}.png").write_bytes(encoded(photo(*[(96, 64), (64, 96)][number % 2], number), "PNG"))
        (root / f"{number}.txt").write_text(json.dumps(captions))
    return {"type": "folder", "root": str(root)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data") / "images")


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    (root / "clip.mp4").write_bytes(video_bytes(12))
    (root / "still.png").write_bytes(encoded(photo(64, 48), "PNG"))
    return {"type": "folder", "root": str(root)}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """A checkpoint with Flux's folders."""
    root = tmp_path_factory.mktemp("flux")
    write_vae(root / "vae", scaling_factor=0.3611, shift_factor=0.1159)
    write_text_encoder(root / "text_encoder", max_length=77)
    write_tokenizer(root / "tokenizer", max_length=77)
    write_t5(root / "text_encoder_2")
    write_tokenizer(root / "tokenizer_2")
    (root / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    return root


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    """A VAE whose variance is negligible, so that a drawn latent shows which pixels were encoded."""
    folder = write_vae(tmp_path_factory.mktemp("sharp"), scaling_factor=1)
    model = load(diffusers.AutoencoderKL, folder)
    model.quant_conv.bias[4:] = -100
    return SimpleNamespace(path=str(folder), model=saved(model, folder))


def recipe(source, batch, keys=(), **dataset):
    return config_of(
        {"source": source, "pipeline": {"type": "recipe", "batch": batch, **dict(keys)}, **dataset}
    )


def batches(config, batch_size=4, epochs=1):
    with LocalLoader(config, batch_size=batch_size, shuffle=False) as loader:
        return [batch for epoch in range(epochs) for batch in (loader.set_epoch(epoch), loader)[1]]


def beside_pixels(source, entry, vae, batch_size=4, **options):
    """Yield the latents of an entry, each with the pixels that the entry gives without its VAE."""
    latents = batches(recipe(source, {"x": {**entry, "vae": vae}}, **options), batch_size)
    pixels = batches(
        recipe(source, {"x": {**entry, "steps": [*entry["steps"], SIGNED]}}, **options), batch_size
    )
    return [(ours["x"], plain["x"]) for ours, plain in zip(latents, pixels, strict=True)]


def close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=1e-4)


def per_channel(values):
    return torch.as_tensor(values).view(1, -1, 1, 1, 1)


def tiny_dc(folder):
    blocks = {"block_types": "ResBlock", "block_out_channels": (8, 8), "layers_per_block": (1, 1)}
    blocks["qkv_multiscales"] = ((), ())
    sides = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in blocks.items()}
    model = saved(diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **sides), folder)
    return lambda pixels: model.encode(pixels).latent * 0.4


def tiny_taesd(folder):
    sides = {f"{side}_block_out_channels": (4, 4) for side in ("encoder", "decoder")}
    model = saved(
        diffusers.AutoencoderTiny(**sides, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1)), folder
    )
    return lambda pixels: model.encode(pixels).latents


def tiny_vq(folder):
    model = saved(diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2), folder)
    return lambda pixels: model.encode(pixels).latents * 0.18215


def tiny_flux2(folder):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = diffusers.AutoencoderKLFlux2(
        **blocks, block_out_channels=(4, 4), latent_channels=2, norm_num_groups=2
    )
    model.bn.running_mean.normal_()
    model.bn.running_var.uniform_(0.5, 2)
    kind = diffusers.Flux2Pipeline
    parts = SimpleNamespace(vae=saved(model, folder), _patchify_latents=kind._patchify_latents)
    return lambda pixels: kind._unpatchify_latents(kind._encode_vae_image(parts, pixels, None))


def tiny_wan(folder):
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    model = saved(diffusers.AutoencoderKLWan(**sizes, **PER_CHANNEL), folder)
    mean, std = map(per_channel, PER_CHANNEL.values())

    def encode(pixels):
        clips = pixels if pixels.ndim == 5 else pixels.unsqueeze(2)
        return (model.encode(clips).latent_dist.mean - mean) / std

    return encode


def tiny_ltx(folder):
    model = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4,
        **{f"{side}block_out_channels": (4,) * 4 for side in ("", "decoder_")},
        **{f"{side}layers_per_block": (1,) * 5 for side in ("", "decoder_")},
        **{f"{side}spatio_temporal_scaling": (True, True, False, False) for side in ("", "decoder_")},
        patch_size=1,
    )
    model.latents_mean.normal_()
    model.latents_std.uniform_(0.5, 2)
    saved(model, folder)
    normalize = diffusers.LTXPipeline._normalize_latents
    return lambda clips: normalize(
        model.encode(clips).latent_dist.mean, model.latents_mean, model.latents_std
    )


def frame_by_frame(folder):
    model = load(diffusers.AutoencoderKL, write_vae(folder))
    return lambda clips: (
        model.encode(clips[0].transpose(0, 1)).latent_dist.mean.transpose(0, 1)[None] * 0.18215
    )


@pytest.mark.parametrize("make", [tiny_dc, tiny_taesd, tiny_vq, tiny_flux2, tiny_wan])
def test_images_through_each_kind_of_autoencoder(source, tmp_path, seeded_torch, make):
    expected = make(tmp_path)
    entry = {"image": "image", "steps": SQUARE}
    ((latents, pixels),) = beside_pixels(source, entry, str(tmp_path), evaluation=True)
    close(latents, expected(pixels))


@pytest.mark.parametrize("make", [tiny_wan, tiny_ltx, frame_by_frame])
def test_clips_and_stills_through_each_kind_of_autoencoder(videos, tmp_path, seeded_torch, make):
    expected = make(tmp_path)
    entry = {"video": ["video", "image"], "frames": [1, 5], "steps": SQUARE}
    pairs = beside_pixels(videos, entry, str(tmp_path), batch_size=1, evaluation=True)
    assert {pixels.shape[2] for _, pixels in pairs} == {1, 5}
    for latents, pixels in pairs:
        close(latents, expected(pixels))


def test_real_weights(source, pretrained):
    vae, t5 = pretrained("stabilityai/sd-vae-ft-mse"), pretrained("google-t5/t5-small")
    steps = [*SQUARE, SIGNED]
    tokenizer = {"path": str(t5), "max_length": 12}
    batch = {
        "latents": {"image": "image", "steps": steps, "vae": str(vae)},
        "pixels": {"image": "image", "steps": steps},
        "embeds": {"text": "txt", "tokenizer": tokenizer, "text_encoder": str(t5)},
    }
    (served,) = batches(recipe(source, batch, evaluation=True))
    posterior = load(diffusers.AutoencoderKL, vae).encode(served["pixels"]).latent_dist
    close(served["latents"], posterior.mean * 0.18215)
    tokens = transformers.AutoTokenizer.from_pretrained(t5)(
        [captions[0] for captions in CAPTIONS], padding="max_length", max_length=12, return_tensors="pt"
    )
    close(served["embeds"], load(transformers.T5EncoderModel, t5)(**tokens).last_hidden_state)


def test_each_visit_draws_from_the_posterior(source, flux):
    image = {"image": "image", "steps": [*SQUARE, SIGNED]}
    served = batches(recipe(source, {"z": {**image, "vae": str(flux / "vae")}, "x": image}), epochs=3)
    posterior = load(diffusers.AutoencoderKL, flux / "vae").encode(served[0]["x"]).latent_dist
    noise = torch.stack([(each["z"] / 0.3611 + 0.1159 - posterior.mean) / posterior.std for each in served])
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    assert len(noise.flatten(0, 1)[:, 0, 0, 0].unique()) == 12


@pytest.mark.parametrize(
    "steps",
    [
        [{"resize": 33}, FLIP, {"random_vertical_flip": {"p": 0.3}}, {"center_crop": 32}],
        [{"resize": 40}, {"random_crop": 32}, FLIP],
    ],
    ids=["stored sides", "encoded at each visit"],
)
def test_views_followers_and_derived_entries_agree_with_the_latent(source, sharp, tmp_path, steps):
    def served(vae, **keys):
        batch = {
            "x": {"image": "image", "views": 2, "steps": [*steps, SIGNED], "vae": vae},
            "encoded_follower": {"image": "image", "follows": "x", "steps": [SIGNED], "vae": vae},
            "follower": {"image": "image", "follows": "x"},
            "offset": {"crop_offset": "encoded_follower"},
            "size": {"original_size": "x"},
        }
        return batches(recipe(source, batch, **keys), epochs=2)

    cache = {"dir": str(tmp_path), "size": "16MB"}
    for plain, ours, cached in zip(
        served(""), served(sharp.path), served(sharp.path, cache=cache), strict=True
    ):
        close(cached, ours, atol=0)
        for key in ("x", "encoded_follower"):
            plain[key] = sharp.model.encode(plain[key].flatten(0, 1)).latent_dist.mean.unflatten(0, (4, 2))
        close(ours, plain)


def invert(sample, metadata, rng):
    return {**sample, "x": 255 - sample["x"], "text": "a dog"}


def test_map_comes_before_the_models(source, sharp, flux):
    encoder = {"path": str(flux), "subfolder": "text_encoder"}
    image = {"image": "image", "steps": [*SQUARE, SIGNED]}
    batch = {
        "x": {**image, "vae": sharp.path},
        "plain": image,
        "text": {"text": "txt", "text_encoder": encoder},
    }
    (served,) = batches(recipe(source, batch, {"map": f"{__name__}:invert"}))
    close(served["x"], sharp.model.encode(-served["plain"]).latent_dist.mean)
    close(served["text"], clip_outputs(flux, ["a dog"] * 4).last_hidden_state)


def test_a_pack_counts_the_tokens_of_the_pixels(source, sharp):
    batch = {"z": {"image": "image", "steps": ["fill_bucket"], "vae": sharp.path}}
    packing = {"tokens": 12, "patch_size": 16, "mix_shapes": True}
    config = recipe(source, batch, {"buckets": {"sizes": [[32, 48], [48, 32]]}}, packing=packing)
    packs = [[tuple(latent.shape) for latent in pack["z"]] for pack in batches(config, batch_size=1)]
    assert list(map(len, packs)) == [2, 2]
    assert sorted(packs[0] + packs[1]) == [(4, 4, 6)] * 2 + [(4, 6, 4)] * 2


def tokens_of(folder, texts, padding="max_length"):
    return transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=padding, return_tensors="pt")


def clip_outputs(flux, texts):
    model = load(transformers.CLIPTextModel, flux / "text_encoder")
    return model(tokens_of(flux / "tokenizer", texts).input_ids)


def test_the_outputs_of_sdxls_second_encoder(source, tmp_path, seeded_torch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        vocab_size=len(VOCABULARY), projection_dim=6, bos_token_id=2, eos_token_id=3, **sizes
    )
    model = saved(transformers.CLIPTextModelWithProjection(config), write_tokenizer(tmp_path))
    batch = {"text": {"text": "txt", "dropout": 0.1}}
    for output in ("last", "penultimate", "pooled"):
        encoder = {"path": str(tmp_path), "output": output}
        batch[output] = {"text": "txt", "follows": "text", "text_encoder": encoder}
    served = batches(recipe(source, batch), epochs=20)
    assert {text for each in served for text in each["text"]} == {*np.concatenate(CAPTIONS)}
    for each in served:
        expected = model(tokens_of(tmp_path, each["text"]).input_ids, output_hidden_states=True)
        close(each["last"], expected.last_hidden_state)
        close(each["penultimate"], expected.hidden_states[-2])
        close(each["pooled"], expected.text_embeds)


@pytest.mark.parametrize(("family", "padding"), [("WanPipeline", "max_length"), (None, "longest")])
def test_padding_that_is_zeros(source, tmp_path, family, padding):
    folder = write_tokenizer(write_t5(tmp_path / "t5"))
    if family:
        (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": family}))
    tokenizer = {"path": str(folder), "padding": padding}
    entry = {"text": "txt", "tokenizer": tokenizer, "text_encoder": str(folder), "mask": "mask"}
    (served,) = batches(recipe(source, {"embeds": entry}, evaluation=True))
    tokens = tokens_of(folder, [captions[0] for captions in CAPTIONS], padding)
    expected = load(transformers.T5EncoderModel, folder)(**tokens).last_hidden_state
    close(served, {"embeds": expected * tokens.attention_mask[..., None], "mask": tokens.attention_mask})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(source, sharp, flux, dtype):
    image = {"image": "image", "steps": [*SQUARE, SIGNED]}
    encoder = {"path": str(flux), "subfolder": "text_encoder", "dtype": dtype}
    batch = {
        "z": {**image, "vae": {"path": sharp.path, "dtype": dtype}},
        "x": image,
        "text": {"text": "txt", "text_encoder": encoder},
    }
    (served,) = batches(recipe(source, batch, evaluation=True))
    assert served["z"].dtype == served["text"].dtype == getattr(torch, dtype)
    close(served["z"].float(), sharp.model.encode(served["x"]).latent_dist.mean, atol=0.1)
    expected = clip_outputs(flux, [captions[0] for captions in CAPTIONS]).last_hidden_state
    close(served["text"].float(), expected, atol=0.1)


def flux_latents(monkeypatch, data, model, *overrides):
    for name, value in {"DATA_ROOT": data, "MODEL": model, "RESOLUTION": 256}.items():
        monkeypatch.setenv(name, str(value))
    return load_config("flux_latents", list(overrides)).document


def test_flux_latents_is_what_fluxs_pipeline_computes(source, flux, monkeypatch):
    captions = "datasets.train.pipeline.batch.captions={text: txt, follows: prompt_embeds}"
    served = batches(flux_latents(monkeypatch, source["root"], flux, captions), batch_size=2)
    pixels = batches(load_config("flux").document, batch_size=2)
    vae = load(diffusers.AutoencoderKL, flux / "vae")
    clip = load(transformers.CLIPTextModel, flux / "text_encoder")
    t5 = load(transformers.T5EncoderModel, flux / "text_encoder_2")
    first, second = (transformers.AutoTokenizer.from_pretrained(flux / f"tokenizer{n}") for n in ("", "_2"))
    theirs = diffusers.FluxPipeline(None, vae, clip, first, t5, second, None)
    for batch, plain in zip(served, pixels, strict=True):
        embeds, pooled, _ = theirs.encode_prompt(batch["captions"], None)
        close(batch["prompt_embeds"], embeds)
        close(batch["pooled_prompt_embeds"], pooled)
        posterior = vae.encode(plain["pixel_values"]).latent_dist
        noise = (batch["latents"] / 0.3611 + 0.1159 - posterior.mean) / posterior.std
        assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001


SERVE_WITHOUT_TORCH = """
import sys
from batchserver.cli import main
assert main(["check", "--config", sys.argv[1], "--batch-size", "2"]) == 0
assert not {"torch", "transformers", "diffusers"} & sys.modules.keys()
"""


def test_a_copy_needs_no_originals_no_models_and_no_torch(flux, tmp_path, monkeypatch):
    data, model = write_data(tmp_path / "data")["root"], shutil.copytree(flux, tmp_path / "model")
    config = flux_latents(monkeypatch, data, model)
    batch = config["datasets"]["train"]["pipeline"]["batch"]
    batch["latents"]["steps"].insert(1, FLIP)
    batch["prompt_embeds"] |= {"mask": "mask", "dropout": 0.4}
    batch["pooled_prompt_embeds"]["text_encoder"]["dtype"] = "bfloat16"
    batch["ids"] = {"text": "txt", "tokenizer": str(model / "tokenizer")}
    expected = batches(config, batch_size=2, epochs=3)
    config = with_copy(config, tmp_path / "copy")
    prepare(config, tmp_path)
    shutil.rmtree(data)
    shutil.rmtree(model)
    for ours, plain in zip(batches(config, batch_size=2, epochs=3), expected, strict=True):
        close(ours.pop("pooled_prompt_embeds"), plain.pop("pooled_prompt_embeds"), atol=0.05)
        close(ours, plain)
    subprocess.run([sys.executable, "-c", SERVE_WITHOUT_TORCH, write_config(config, tmp_path)], check=True)

    config["datasets"]["train"]["pipeline"]["batch"]["latents"]["vae"]["path"] = str(tmp_path / "another")
    status, output = run("check", config, tmp_path)
    assert status and "batch.latents.vae.path" in output


def test_a_copy_of_bucketed_captions_has_every_prompt(flux, tmp_path):
    write_data(tmp_path / "data")
    model = shutil.copytree(flux, tmp_path / "model")
    (tmp_path / "templates").write_text("a photo of [name]\n[filewords]\n[filewords], [name]")
    keys = {
        "template_file": str(tmp_path / "templates"),
        "vae": str(model / "vae"),
        "text_encoder": {"path": str(model), "subfolder": "text_encoder"},
        "encoding_cache_dir": str(tmp_path / "encodings"),
    }
    made = {
        "type": "bucketed_captions",
        "width": 64,
        "height": 64,
        "include_cond": True,
        "caption_dropout": 0.2,
    }
    source = {"type": "caption_folder", "root": str(tmp_path / "data")}
    config = config_of({"source": source, "pipeline": {**made, **keys}})
    expected = batches(config, epochs=4)
    config = with_copy(config, tmp_path / "copy")
    prepare(config, tmp_path)
    for name in ("data", "model", "encodings"):
        shutil.rmtree(tmp_path / name)
    for ours, plain in zip(batches(config, epochs=4), expected, strict=True):
        assert ours.cond_text == plain.cond_text
        close([ours.latent_sample, *ours.cond], [plain.latent_sample, *plain.cond])


def latent(*steps, **keys):
    return {"image": "image", "steps": [*SQUARE, *steps], "vae": "unread", **keys}


@pytest.mark.parametrize(
    ("batch", "keys", "message"),
    [
        ({"z": latent("random_grayscale")}, {}, "batch.z: random_grayscale in batch.z.steps is random"),
        ({"z": latent(SIGNED, "random_erasing")}, {}, "random_erasing in batch.z.steps"),
        (
            {"x": latent({"random_crop": 16}, vae=None), "z": latent(follows="x")},
            {},
            "batch.z: random_crop in batch.x.steps",
        ),
        ({"z": latent()}, {"map": "a:b"}, "batch.z: the pipeline's `map`"),
        (
            {"z": {"video": "video", "frames": 5, "start": "random", "steps": SQUARE, "vae": "unread"}},
            {},
            "batch.z has `start: random`",
        ),
        ({"t": {"text": "txt", "text_encoder": "unread", "shuffle_tags": True}}, {}, "batch.t.shuffle_tags"),
        ({"t": {"text": "txt", "text_encoder": "unread"}}, {"map": "a:b"}, "batch.t: the pipeline's `map`"),
    ],
)
def test_what_cannot_be_stored_is_named(batch, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        Models(pipeline("recipe", batch=batch, **keys)).require_storable()
    if not keys:
        Models(pipeline("recipe", batch=batch, evaluation=True)).require_storable()


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        (latent(dtype="uint8"), {}, "`dtype` inside `vae`"),
        (latent({"patchify": 2}), {}, "remove patchify"),
        (latent(), {"batch_steps": ["mix_up"]}, "x has latents"),
        ({"text": "txt", "text_encoder": "unread", "pad_value": 0}, {}, "pad_value is for tokens"),
        ({"text": "txt", "vae": "unread"}, {}, "unknown key 'vae'"),
    ],
)
def test_keys_that_have_no_meaning_with_a_model(entry, keys, message):
    with pytest.raises(ConfigError, match=message):
        pipeline("recipe", batch={"x": entry}, **keys)


def test_t5_has_no_pooled_output(flux):
    encoder = {"path": str(flux), "subfolder": "text_encoder_2", "output": "pooled"}
    with pytest.raises(ConfigError, match="no pooled output"):
        pipeline("recipe", batch={"x": {"text": "txt", "text_encoder": encoder}}).open()


def test_latents_are_not_shown_as_pictures():
    made = pipeline("recipe", batch={"z": latent(), "x": latent(vae=None)})
    batch = {"z": np.zeros((2, 3, 4, 4), np.float32), "x": np.zeros((2, 3, 32, 32), np.uint8)}
    assert made.sheet_pictures(batch, 2).keys() == {"x"}
