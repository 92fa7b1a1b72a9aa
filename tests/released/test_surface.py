"""All that the release documented is still there. More may have been added."""

import ast

import pytest

from batchserver import LocalLoader
from released import processes, surface
from released.cases import CASES, HERE, read_json

RELEASED = read_json(HERE / "surface.json")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_PRESET_VARIABLES = (
    "DATA_ROOT",
    "IMAGE_ROOT",
    "LIST_FILE",
    "TEMPLATE_FILE",
    "TOKENS_FILE",
    "TRAIN_SHARDS",
    "VALIDATION_SHARDS",
)


def missing(released, today):
    return sorted(set(released) - set(today))


def assert_takes_the_same_calls(method, released, today):
    released_positions = [name for name, kind, _ in released if kind in _POSITIONAL]
    positions = [name for name, kind, _ in today if kind in _POSITIONAL]
    assert positions[: len(released_positions)] == released_positions, method

    defaults = {name: default for name, _, default in today}
    for name, _, released_default in released:
        assert name in defaults, f"{method} has lost {name}"
        default = defaults.pop(name)
        assert released_default in (None, default), f"{method} has another default for {name}"
    # The release's LocalLoader required `batch_size` too, inside `**options`.
    defaults.pop("batch_size", None)
    assert None not in defaults.values(), f"{method} has a new parameter with no default"


@pytest.mark.parametrize("name", RELEASED["python"])
def test_classes_and_signatures(name):
    released = RELEASED["python"][name]
    today = surface.python_surface()[name]
    assert not missing(released["bases"], today["bases"])
    assert not missing(released["members"], today["members"])
    for member, parameters in released["members"].items():
        if parameters is not None:
            assert_takes_the_same_calls(member, parameters, today["members"][member])


def test_the_local_loader_takes_the_keywords_of_the_remote_one():
    parameters = RELEASED["python"]["batchclient.RemoteLoader"]["members"]["__init__"]
    keywords = {name: ast.literal_eval(default) for name, _, default in parameters if default}
    LocalLoader("synthetic.yaml", batch_size=1, **keywords).close()


def test_the_keys_of_stats(todays_server):
    assert not missing(RELEASED["stats"], surface.stats_keys(todays_server))


def test_commands_and_flags(tmp_path):
    today = surface.flags(processes.REPOSITORY, tmp_path)
    for command, flags in RELEASED["flags"].items():
        assert not missing(flags, today[command]), command


def test_rpcs_and_messages():
    assert not missing(RELEASED["wire"], surface.wire_surface())


def test_services_routes_and_metrics(todays_server):
    today = surface.served_surface(todays_server)
    for kind, released in RELEASED["served"].items():
        assert not missing(released, today[kind]), kind


def test_the_keys_of_servers_datasets_and_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LocalLoader(HERE / "every_key.yaml", batch_size=1).close()


def test_the_keys_of_pipelines(beside_inputs):
    """A description lists every key of its pipeline, those at their defaults too."""
    datasets = {
        name: {**case.dataset, "pipeline": case.expected()["description"]["settings"]}
        for name, case in CASES.items()
    }
    LocalLoader({"datasets": datasets}, "text_image", batch_size=1).close()


@pytest.mark.parametrize("preset", RELEASED["presets"])
def test_presets(preset, tmp_path, monkeypatch):
    for variable in _PRESET_VARIABLES:
        monkeypatch.setenv(variable, str(tmp_path))
    LocalLoader(preset, batch_size=1).close()
