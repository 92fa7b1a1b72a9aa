"""The manual's tables of keys and steps agree with the code."""

from docs import generate


def test_the_tables_are_up_to_date():
    stale = [page.name for page in generate.DOCS.rglob("*.md") if generate.filled(page) != page.read_text()]
    assert stale == [], "run `python docs/generate.py`"


def test_every_key_is_described_once():
    assert generate.problems() == []
