"""The examples of the manual's pages on sources, orders, packs and prepared copies."""

import re
from pathlib import Path

import pytest

from batchserver import cli
from batchserver.config.files import load_config
from support.pipeline_data import write_layouts

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["reference/orders.md", "reference/packs.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    for name, value in write_layouts(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for language, text in _BLOCK.findall((DOCS / page).read_text()):
        if language == "yaml":
            Path("config.yaml").write_text(text)
            assert cli.main(["check", "--config", "config.yaml", "--batch-size", "2"]) == 0
        elif file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, {})


@pytest.mark.parametrize(
    "page",
    [
        "guides/data-changes.md",
        "reference/sources.md",
        "reference/hugging-face-datasets.md",
        "reference/shards.md",
        "guides/prepare.md",
        "reference/storage.md",
    ],
)
def test_configs_of_data_that_is_not_here_are_valid(page, tmp_path):
    configs = [text for language, text in _BLOCK.findall((DOCS / page).read_text()) if language == "yaml"]
    assert configs
    for text in configs:
        (tmp_path / "config.yaml").write_text(text)
        assert load_config(tmp_path / "config.yaml").datasets
