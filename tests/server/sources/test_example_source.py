"""The source that docs/internals/contributing.md shows as an example."""

import re
from pathlib import Path

import pytest

from batchserver import LocalLoader
from batchserver.cli import entry as cli
from batchserver.sources import SOURCE_TYPES

PAGE = Path(__file__).parents[3] / "docs/internals/contributing.md"


@pytest.fixture
def quotes(tmp_path, monkeypatch):
    """Write the page's module and config, and register the source. A built-in source needs neither."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("text_lines.py", "config.yaml"):
        Path(name).write_text(re.search(rf"^# {name}\n(.*?)^```", PAGE.read_text(), re.M | re.S)[1])
    monkeypatch.setitem(SOURCE_TYPES, "text_lines", "text_lines:TextLines")
    Path("quotes").mkdir()
    return Path("quotes")


def served():
    with LocalLoader("config.yaml", batch_size=1) as loader:
        return {loader.last_batch.names[0]: batch["captions"][0] for batch in loader}  # noqa: B035


def test_it_serves_each_line_and_notices_new_ones(quotes):
    (quotes / "a.txt").write_bytes("one\n\nzwei größer\r\n".encode())
    assert cli.main(["check", "--config", "config.yaml"]) == 0
    assert served() == {"a.txt:1": "one", "a.txt:3": "zwei größer"}

    (quotes / "b.txt").write_text("three")
    assert served() == {"a.txt:1": "one", "a.txt:3": "zwei größer", "b.txt:1": "three"}
    assert cli.main(["index", "--force", "--config", "config.yaml"]) == 0
