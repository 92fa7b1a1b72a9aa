"""A resume under other settings names each key with both values, and `replay` refuses them."""

import json

import pytest
import torch

from batchserver import LocalLoader
from batchserver.cli import main
from support.toys import config_of, files_source, numbers

SECRET = "hunter2"


def tinted(pixels, strength, login):
    return pixels


@pytest.fixture
def recipe(tmp_path):
    source = {**files_source(tmp_path / "data", 8), "root": str(tmp_path / "data")}

    def recipe(*steps, **keys):
        batch = {"images": {"image": "image", "steps": [{"resize": [16, 16]}, *steps]}}
        return config_of({"source": source, "pipeline": {"type": "recipe", "batch": batch, **keys}})

    return recipe


def trained(config, state=None):
    """The next batch, and the cursor after it."""
    with LocalLoader(config, batch_size=2) as loader:
        if state:
            loader.load_state_dict(state)
        return next(iter(loader)), json.loads(json.dumps(loader.state_dict()))


@pytest.fixture
def replay(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)

    def replay(config, state, step):
        """The batch, or else the error's text."""
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        (tmp_path / "cursor.json").write_text(json.dumps(state))
        files = {"config": "config.yaml", "cursor": "cursor.json", "output": "batch.pt"}
        status = main(
            ["replay", f"--step={step}", *(f"--{key}={tmp_path / name}" for key, name in files.items())]
        )
        return capsys.readouterr().err if status else torch.load(tmp_path / "batch.pt")

    return replay


def test_a_resume_names_each_change_once(caplog):
    _, state = trained(config_of(numbers(100, payload=32, rich=True, outage_file="x" * 40)))
    assert "x" * 40 not in json.dumps(state)
    changed = config_of(numbers(100, payload=48, outage_file="y" * 40))
    trained(changed, trained(changed, state)[1])
    (message,) = caplog.messages
    assert "outage_file has changed; payload was 32 and is now 48; rich was true and is now false." in message


@pytest.mark.parametrize(
    ("then", "now", "change"),
    [
        ([{"center_crop": 8}], [{"center_crop": 9}], "1.center_crop.size was [8, 8] and is now [9, 9]"),
        (
            ["random_horizontal_flip"],
            [{"random_horizontal_flip": {"p": 0.25}}],
            "1.random_horizontal_flip.p was 0.5 and is now 0.25",
        ),
        ([{"center_crop": 8}], [{"random_crop": 8}], "1 was center_crop and is now random_crop"),
        (["random_horizontal_flip"], [], "1 was random_horizontal_flip and is now not set"),
    ],
)
def test_a_change_deep_in_a_recipe_is_named(recipe, caplog, then, now, change):
    trained(recipe(*now), trained(recipe(*then))[1])
    (message,) = caplog.messages
    assert f"settings: batch.images.steps.{change}." in message


def test_the_text_given_to_a_users_step_stays_out_of_cursors_and_messages(recipe, caplog):
    step = f"{__name__}:tinted"
    _, state = trained(recipe({step: {"strength": 1, "login": SECRET}}))
    _, state = trained(recipe({step: {"strength": 2, "login": SECRET * 2}}), state)
    assert "tinted.strength was 1 and is now 2" in caplog.text and "tinted.login has changed" in caplog.text
    assert SECRET not in json.dumps(state) + caplog.text
    assert len(json.dumps(state)) < 2000


def test_replay_takes_each_step_under_its_own_settings_only(recipe, replay):
    configs = [recipe({"center_crop": size}) for size in (8, 9, 10)]
    batches = []
    state = None
    for config in configs:
        batch, state = trained(config, state)
        batches.append(batch)
    for step, batch in enumerate(batches):
        assert torch.equal(replay(configs[step], state, step)["images"], batch["images"])
        other = (step + 1) % 3
        assert f"size was {[8 + step] * 2} and is now {[8 + other] * 2}" in replay(
            configs[other], state, step
        )


def test_replay_refuses_other_names_for_the_sources_fields(recipe, replay):
    config = recipe()
    _, state = trained(config)
    config["datasets"]["train"]["source"]["fields"] = {"jpg": "image"}
    assert "source.fields.jpg was not set and is now image" in replay(config, state, 0)
