"""Runs the examples of the pages on pipelines, recipes and latents, on small data and in this process."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import batchclient
from batchserver import LocalLoader, cli
from batchserver.config.files import load_config
from batchserver.core.settings import import_object
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.recipe import ENTRY_TYPES, STEP_TYPES
from support.pipeline_data import SAMPLES, write_layouts
from support.tiny_models import VOCABULARY, write_tokenizer, write_vae

DOCS = Path(__file__).parents[3] / "docs"
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SECTIONS = {
    f"{page}: {section.splitlines()[0]}": blocks
    for page in ("reference/pipelines.md", "guides/own-code.md", "reference/recipes.md")
    for section in re.split(r"^## ", (DOCS / page).read_text(), flags=re.MULTILINE)
    if (blocks := _BLOCK.findall(section))
}


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    layouts = write_layouts(root, depth_maps=True)
    return {**layouts, "VAE": str(write_vae(root / "vae"))}


def as_config(recipe_keys):
    source = {"type": "webdataset", "shards": "${TRAIN_SHARDS}"}
    pipeline = {"type": "recipe", **yaml.safe_load(recipe_keys)}
    return yaml.safe_dump({"datasets": {"train": {"source": source, "pipeline": pipeline}}}, sort_keys=False)


@pytest.mark.parametrize("section", SECTIONS)
def test_examples(section, variables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    served = {}
    monkeypatch.setattr(batchclient, "RemoteLoader", lambda address, **keys: LocalLoader(served, **keys))

    def serve(config, names, overrides=()):
        for name, value in variables.items():
            monkeypatch.setenv(name, value if name in names else "")
        served.update(load_config(config, overrides).document)
        for dataset in served["datasets"]:
            with LocalLoader(served, dataset=dataset, batch_size=1) as loader:
                assert len(next(iter(loader)))

    namespace = {"RemoteLoader": batchclient.RemoteLoader}
    for language, text in SECTIONS[section]:
        if language == "yaml":
            Path("config.yaml").write_text(text if text.startswith("datasets:") else as_config(text))
            serve("config.yaml", variables)
        elif language == "sh":
            words = shlex.split(text.replace("\\\n", ""))
            start = words.index("batchserver")
            assert words[start + 1 : start + 3] == ["serve", "--config"]
            serve(words[start + 3], [word.partition("=")[0] for word in words[:start]], words[start + 4 :])
        elif module := re.match(r"# (\w+)\.py\n", text):
            Path(f"{module[1]}.py").write_text(text)
        elif language != "text":
            assert language == "python"
            exec(text, namespace)


def test_the_guide_to_latents_trains_from_its_prepared_copy(tmp_path, monkeypatch):
    """The guide runs as written. Its two Hub names are folders here, which hold tiny models."""
    from transformers import T5Config, T5ForConditionalGeneration

    monkeypatch.chdir(tmp_path)
    write_vae("stabilityai/sd-vae-ft-mse")
    write_tokenizer("google-t5/t5-small")
    t5 = T5Config(vocab_size=len(VOCABULARY), d_model=512, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    T5ForConditionalGeneration(t5).save_pretrained("google-t5/t5-small")
    Path("photos").mkdir()
    for key, sample in list(SAMPLES.items())[:4]:
        Path(f"photos/{key}.jpg").write_bytes(sample.jpeg)
        Path(f"photos/{key}.txt").write_text(sample.caption)
    blocks = dict(_BLOCK.findall((DOCS / "guides/latents.md").read_text()))

    Path("latents.yaml").write_text(blocks["yaml"])
    assert cli.main(shlex.split(blocks["sh"])[1:]) == 0
    for folder in ("photos", "stabilityai", "google-t5"):
        shutil.rmtree(folder)
    namespace = {}
    exec(blocks["python"], namespace)

    assert namespace["latents"].shape == namespace["output"].sample.shape == (4, 4, 32, 32)
    assert namespace["batch"]["embeddings"].shape == (4, 77, 512)


@pytest.mark.parametrize("type", PIPELINE_TYPES)
def test_every_key_is_documented(type):
    names = ("reference/pipelines.md", "reference/images.md", "guides/own-code.md", "reference/recipes.md")
    pages = "".join((DOCS / page).read_text() for page in names)
    documented = set(re.findall(r"`(\w+)", pages))
    assert {type, *import_object(PIPELINE_TYPES[type]).model_fields} - documented == set()


def test_every_entry_step_and_argument_of_a_recipe_is_documented():
    pages = "".join((DOCS / page).read_text() for page in ("reference/recipes.md", "reference/video.md"))
    documented = set(re.findall(r"`(\w+)", pages))
    for name, home in {**ENTRY_TYPES, **STEP_TYPES}.items():
        assert {name, *import_object(home).model_fields} - documented == set()
