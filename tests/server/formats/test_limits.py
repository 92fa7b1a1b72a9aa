"""Each limit gives a quick refusal that names it. The inputs are in `support/capped.py`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from braceexpand import braceexpand
from hypothesis import assume, given
from hypothesis import strategies as st

import support.shards
from batchserver.core.errors import ConfigError
from batchserver.sources.files import braces

TOO_MANY = "ConfigError: .* stands for more than 5,000,000 files"
TOO_LARGE = (
    r"BadRecord: its pickle of [\d,]+ bytes unpacks to more than its limit of [\d,]+ \(16 MiB plus 16 times"
)
EXPECTED = {
    "a long range": TOO_MANY,
    "ranges multiplied": TOO_MANY,
    "alternatives multiplied": TOO_MANY,
    "a number of 5,000 digits": TOO_MANY,
    "nested braces": "ConfigError: .* nested more than 16 deep",
    "a claimed bytearray": "BadRecord: .* claims 3,221,225,472 bytes, and is limited to the 1 that follow",
    "claimed bytes": "BadRecord: its pickle cannot be read: EOFError",
    "a claimed shape": "BadRecord: .* shape does not fit the 16 bytes",
    "shared lists": TOO_LARGE,
    "shared tuples in a set": TOO_LARGE,
    "copies of one text": TOO_LARGE,
    "a shared array": TOO_LARGE,
    "deep lists": "BadRecord: .* nested more than 100 deep",
    "stride 0": TOO_LARGE,
    "stride 0, legacy": TOO_LARGE,
    "stride 0, many": TOO_LARGE,
    "a set of stride 0": "BadRecord: .* Tensor was found where a list was expected",
    "a deflated file": TOO_LARGE,
    "gz members": "BuildFailed: the .gz fields of one batch, up to gz.tar/4, .* limit of 1 GiB",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs Linux's cap on a process's memory")
    tests = Path(support.shards.__file__).parents[1]
    path = os.pathsep.join([str(tests), os.environ.get("PYTHONPATH", "")])
    printed = subprocess.check_output(
        [sys.executable, "-m", "support.capped"],
        cwd=tmp_path_factory.mktemp("capped"),
        env={**os.environ, "PYTHONPATH": path},
    )
    return json.loads(printed)


@pytest.mark.parametrize("case", EXPECTED)
def test_a_small_input_that_stands_for_a_vast_one_is_refused(outcomes, case):
    assert re.match(EXPECTED[case], outcomes[case]), outcomes[case]


def test_a_shortage_of_memory_is_no_bad_record(outcomes):
    errors = [outcome.partition(":")[0] for case, outcome in outcomes.items() if "without room" in case]
    assert errors == ["MemoryError"] * 4


PATTERNS = st.recursive(
    st.sampled_from(["", "a", "b,c", "{1..3}", "{09..2..3}", "{-1..1..0}", "{a..e..2}"]),
    lambda inner: st.lists(inner, max_size=3).flatmap(
        lambda parts: st.sampled_from(["".join(parts), "{" + ",".join(parts) + "}"])
    ),
    max_leaves=6,
)


@given(PATTERNS.filter(lambda text: "{" in text))
def test_the_limit_on_braces_is_exact(text):
    names = list(braceexpand(text, escape=False))
    assume(len(names) > 1)  # For bracex, a limit of 0 means no limit.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(braces, "MAX_FILES", len(names))
        assert braces.expand_braces(text) == names
        patch.setattr(braces, "MAX_FILES", len(names) - 1)
        with pytest.raises(ConfigError, match="stands for more than"):
            braces.expand_braces(text)
