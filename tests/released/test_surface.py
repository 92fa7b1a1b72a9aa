"""All that the release documented is still there. More may have been added."""

import ast

import pytest
from pydantic_core import to_jsonable_python

from batchserver import LocalLoader
from batchserver.core.released_defaults import released_defaults
from released import processes, surface
from released.cases import CASES, HERE, read_json

SURFACES = {path.stem: read_json(path) for path in sorted((HERE / "surface").iterdir())}
every_release = pytest.mark.parametrize("released", SURFACES.values(), ids=SURFACES)
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_PRESET_VARIABLES = (
    "DATA_FILES",
    "DATA_ROOT",
    "IMAGE_ROOT",
    "LIST_FILE",
    "METADATA_FILE",
    "MODEL",
    "TEMPLATE_FILE",
    "TOKENIZER",
    "TOKENS_FILE",
    "TRAIN_SHARDS",
    "VALIDATION_ROOT",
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
        if (name, default) == ("workers", "None"):
            default = "0"  # None takes a DataLoader's own number, and with a config it still means 0.
        assert released_default in (None, default), f"{method} has another default for {name}"
    # The release's LocalLoader required `batch_size` too, inside `**options`.
    defaults.pop("batch_size", None)
    assert None not in defaults.values(), f"{method} has a new parameter with no default"


@pytest.mark.parametrize(
    ("commit", "name"), [(commit, name) for commit, pin in SURFACES.items() for name in pin["python"]]
)
def test_classes_and_signatures(commit, name):
    released = SURFACES[commit]["python"][name]
    today = surface.python_surface()[name]
    assert not missing(released["bases"], today["bases"])
    assert not missing(released["members"], today["members"])
    for member, parameters in released["members"].items():
        if parameters is not None:
            assert_takes_the_same_calls(member, parameters, today["members"][member])


@every_release
def test_the_local_loader_takes_the_keywords_of_the_remote_one(released):
    parameters = released["python"]["batchclient.RemoteLoader"]["members"]["__init__"]
    keywords = {name: ast.literal_eval(default) for name, _, default in parameters if default}
    LocalLoader("synthetic.yaml", batch_size=1, **keywords).close()


@every_release
def test_the_keys_of_stats(released, todays_server):
    assert not missing(released["stats"], surface.stats_keys(todays_server))


def test_commands_and_flags(tmp_path):
    today = surface.flags(processes.REPOSITORY, tmp_path)
    for released in SURFACES.values():
        for command, flags in released["flags"].items():
            assert not missing(flags, today[command]), command


@every_release
def test_rpcs_and_messages(released):
    assert not missing(released["wire"], surface.wire_surface())


@every_release
def test_services_routes_and_metrics(released, todays_server):
    today = surface.served_surface(todays_server)
    for kind, names in released["served"].items():
        assert not missing(names, today[kind]), kind


@pytest.mark.parametrize("part", SURFACES["e1a0d6f"]["defaults"])
def test_every_key_is_kept_and_signatures_compare_it_with_its_released_default(part):
    released = SURFACES["e1a0d6f"]["defaults"][part]
    kind = surface.config_classes()[part]
    frozen = {key: [to_jsonable_python(value)] for key, value in released_defaults(kind).items()}
    compared_with = surface.config_defaults()[part] | frozen
    assert not missing(released, compared_with)
    with_defaults = {key: default for key, default in released.items() if default}
    assert {key: compared_with[key] for key in with_defaults} == with_defaults


def test_the_keys_of_servers_datasets_and_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LocalLoader(HERE / "every_key.yaml", batch_size=1).close()


def test_the_keys_of_pipelines(beside_inputs):
    """A description lists every key of its pipeline, those at their defaults too."""
    datasets = {
        name: {**case.dataset, "pipeline": case.expected()["description"]["settings"]}
        for name, case in CASES.items()
        if case.dataset["pipeline"]["type"] != "recipe"  # Its description is not written as a config is.
    }
    LocalLoader({"datasets": datasets}, "text_image", batch_size=1).close()


@pytest.mark.parametrize("preset", sorted({name for pin in SURFACES.values() for name in pin["presets"]}))
def test_presets(preset, tmp_path, monkeypatch):
    for variable in _PRESET_VARIABLES:
        monkeypatch.setenv(variable, str(tmp_path))
    LocalLoader(preset, batch_size=1).close()
