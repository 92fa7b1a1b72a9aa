"""Runs the examples of the pages on pipelines and on migrating, on small data and in this process."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import batchclient
from batchserver import LocalLoader
from batchserver.config.files import load_config
from batchserver.core.settings import import_object
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.recipe import ENTRY_TYPES, STEP_TYPES
from support.pipeline_data import write_layouts
from support.tiny_models import write_text_encoder, write_tokenizer, write_vae

DOCS = Path(__file__).parents[3] / "docs"
SECTIONS = {
    f"{page}: {section.splitlines()[0]}": blocks
    for page in (
        "reference/pipelines.md",
        "guides/own-code.md",
        "reference/recipes.md",
        "reference/migrating.md",
    )
    for section in re.split(r"^## ", (DOCS / page).read_text(), flags=re.MULTILINE)
    if (blocks := re.findall(r"^```(\w*)\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
}


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_text_encoder(root / "text_encoder")
    for name in ("tokenizer", "tokenizer_2"):
        write_tokenizer(root / name)
    layouts = write_layouts(root, depth_maps=True)
    return {**layouts, "VAE": str(write_vae(root / "vae")), "CHECKPOINT": str(root)}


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
            Path("config.yaml").write_text(text)
            serve("config.yaml", variables)
        elif language == "sh":
            words = shlex.split(text.replace("\\\n", ""))
            start = words.index("batchserver")
            assert words[start + 1] == "--config"
            serve(words[start + 2], [word.partition("=")[0] for word in words[:start]], words[start + 3 :])
        elif module := re.match(r"# (\w+)\.py\n", text):
            Path(f"{module[1]}.py").write_text(text)
            sys.modules.pop(module[1], None)
        elif language != "text":
            assert language == "python"
            exec(text, namespace)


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
