"""Today's code gives the keys and the bytes that the release gave, for every case."""

import pytest

from batchproto.concealing import concealed
from released.cases import CASES, HERE, index_keys
from released.descriptions import describe
from released.summaries import assert_same

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
STORED_CASES = {name: case for name, case in CASES.items() if "source" in case.dataset}


def test_no_recorded_case_has_been_dropped():
    assert {path.stem for path in (HERE / "expected").iterdir()} == set(CASES)


@every_case
def test_batches(case, beside_inputs):
    with case.local_loader("local-index") as loader:
        assert_same(case.pinned_steps(loader), case.expected()["steps"])


@pytest.mark.parametrize("case", STORED_CASES.values(), ids=STORED_CASES)
def test_index_keys(case, beside_inputs, tmp_path):
    with case.local_loader(tmp_path) as loader:
        loader.state_dict()  # The first use builds the index.
    assert index_keys(tmp_path) == case.expected()["index_keys"]


@every_case
def test_signature_fingerprints_and_order(case, todays_server):
    found = describe(todays_server.address, case)
    expected = case.expected()["description"]
    if "kwargs" in expected["settings"]:  # Free-form text is now sent as digests.
        expected["settings"]["kwargs"] = concealed(expected["settings"]["kwargs"])
    found["settings"] = _without_new_keys(found["settings"], expected["settings"])
    assert_same(found, expected)


def _without_new_keys(settings, released):
    """A pipeline may gain keys. Those that it had keep their values, since a loader's `expect` reads them."""
    if not (isinstance(settings, dict) and isinstance(released, dict)):
        return settings
    return {key: _without_new_keys(settings[key], released[key]) for key in settings if key in released}
