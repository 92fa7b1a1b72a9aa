import pytest

from batchserver.core.errors import ConfigError
from batchserver.sources.conditions import parse_condition
from batchserver.sources.tables.jsonl import JsonLines

DOCUMENT = {
    "score": 5.5,
    "lang": "en",
    "safe": True,
    "note": None,
    "exif": {"Make": "Leica Camera"},
    "flat.key": 1,
    "size": [640, 480],
    "big": 2**60 + 1,
    "nan": float("nan"),
}


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("score >= 5.5", True),
        ("score>5.5", False),
        ("score < 1e1", True),
        ("score <= -1", False),
        ("score != 5", True),
        ("lang == en", True),
        ("lang == 'EN'", False),
        ("lang in [de, 'en',]", True),
        ('lang not  in ("de", "en")', False),
        ("safe == True", True),
        ("note == null", True),
        ("note != null", False),
        ("score != null", True),
        ("note > 1", False),
        ('exif.Make == "Leica Camera"', True),
        ("flat.key == 1", True),
        ("size.1 == 480", True),
        ("size.2 == 480", False),
        (f"big == {2**60}", False),
        ("nan >= 0", False),
        ("absent != 1", False),
        ("lang != 1", False),
        ("lang > 1", False),
    ],
)
def test_conditions(text, passes):
    assert (parse_condition(text).objection(DOCUMENT) is None) == passes


def test_objections_tell_a_missing_or_mistyped_value_from_a_failing_one():
    objection = parse_condition("a.b > 2").objection
    assert objection({"a": {"b": 1}}) == "it fails `a.b > 2`"
    assert objection({"a": 1}) == objection([]) == "its json has no a.b"
    assert "has text for a.b" in objection({"a": {"b": "3"}})


@pytest.mark.parametrize(
    "text",
    ["a", "a = 1", "a >= ", "a > 5,5", "a > 1 and b < 2", "1 < a < 2", "a in 1", "a > null", "a == len('x')"],
)
def test_a_condition_that_cannot_be_read_is_a_config_error(text):
    with pytest.raises(ConfigError, match=r"^source\.where: "):
        JsonLines.parse({"path": "a", "where": text}, "source")


def test_one_value_stands_for_a_list_and_a_pin_is_checked():
    source = JsonLines.parse({"path": "a", "where": "a > 1", "exclude": 7, "snapshot": ""}, "source")
    assert (source.where, source.exclude, source.snapshot) == (("a > 1",), ("7",), "auto")
    with pytest.raises(ConfigError, match=r"source\.snapshot: must be auto, stored"):
        JsonLines.parse({"path": "a", "snapshot": "../latest"}, "source")
