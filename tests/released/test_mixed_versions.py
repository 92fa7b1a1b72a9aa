"""The release's clients and servers work with today's, as they must during an upgrade."""

import pytest

from released import processes
from released.cases import CASES, config_of, copy_inputs
from released.summaries import assert_same
from released.trainer import passes_over

pytestmark = pytest.mark.skipif(
    not processes.has_commit(processes.FIRST_RELEASE),
    reason=f"needs commit {processes.FIRST_RELEASE} in the git history",
)

# Between them they have every source, and every kind of address, record and value that crosses the wire.
NAMES = (
    "source_caption_folder",
    "class_conditional",
    "pretokenized_lines",
    "pyramid_flow",
    "text_image_bfloat16",
    "deny",
    "bad_records",
    "order_evaluation",
    "order_padded",
    "order_same_bucket_per_step",
    "mixture",
    "mixture_with_buckets",
    "user_draws",
    "torch_dataset",
)
every_name = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return processes.export(processes.FIRST_RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def released_server(release, folder_with_inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released-server")
    copy_inputs(folder)
    config = config_of([CASES[name] for name in NAMES], "served-index")
    with processes.serving(release, config, folder) as server:
        yield server


def assert_pinned(passes, name):
    for steps in passes:
        assert_same(steps, CASES[name].expected()["steps"])


@every_name
def test_todays_client_with_the_released_server(name, released_server):
    assert_pinned(passes_over([released_server.address], name), name)


@every_name
def test_todays_client_with_both_servers(name, released_server, todays_server):
    assert_pinned(passes_over([released_server.address, todays_server.address], name), name)


def test_the_released_client_with_todays_server_and_with_both(release, released_server, todays_server):
    fleets = [[todays_server.address], [released_server.address, todays_server.address]]
    jobs = [(servers, name) for servers in fleets for name in NAMES]
    results = processes.run_module(release, "released.trainer", jobs, release)
    for (_, name), passes in zip(jobs, results, strict=True):
        assert_pinned(passes, name)
