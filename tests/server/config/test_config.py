import pytest

from batchserver.config.files import load_config
from batchserver.core.errors import ConfigError

CLEAN = """\
server: {port: 1234, workers: auto}
datasets:
  train:
    source: {type: image_folder, root: /data/é}
    pipeline: {type: pyramid_flow, num_stages: 3}
"""


def load(tmp_path, text, *overrides, **server):
    (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(str(tmp_path / "config.yaml"), overrides, **server)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n# a comment\n\n" + CLEAN + "\n\n",
    ],
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(tmp_path, text):
    assert load(tmp_path, text).document == load(tmp_path, CLEAN).document


def test_flags_beat_overrides_which_beat_the_file(tmp_path):
    config = load(tmp_path, CLEAN, "server.port=1", "datasets.train.pipeline.flip=false", port=2, host=None)
    pipeline = config.datasets["train"].pipeline
    assert (config.server.port, config.server.host, pipeline.flip, pipeline.num_stages) == (
        2,
        "127.0.0.1",
        False,
        3,
    )


def test_environment_variables_and_their_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA", "/mnt/a: b")
    text = CLEAN.replace("/data/é", '"${DATA}/${SPLIT_UNSET:-train}/$${kept}"')
    assert load(tmp_path, text).datasets["train"].sources[0].source.root == "/mnt/a: b/train/${kept}"


def test_a_file_here_beats_the_preset_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("imagenet_pyramid.yaml").datasets["train"].pipeline.num_stages == 4
    (tmp_path / "imagenet_pyramid.yaml").write_text(CLEAN)
    assert load_config("imagenet_pyramid.yaml").datasets["train"].pipeline.num_stages == 3


def test_keys_with_leading_zeros_stay_text(tmp_path):
    config = load(tmp_path, CLEAN, "datasets.train.deny=[000123, 17]")
    assert config.datasets["train"].settings.deny == {"000123", "17"}


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (
            CLEAN.replace("num_stages", "num_stage"),
            [],
            r"train\.pipeline: unknown key 'num_stage'.*'num_stages'",
        ),
        (CLEAN.replace("datasets", "Datasets"), [], "did you mean 'datasets'"),
        (CLEAN.replace("pyramid_flow", "pyramid"), [], r"pipeline\.type: .* did you mean 'pyramid_flow'"),
        (CLEAN + "server: {}\n", [], "line 6: 'server' is repeated"),
        (CLEAN.replace("  train", "\ttrain"), [], "line 3: .*indent with spaces"),
        (CLEAN.replace("/data/é", "${ROOT}"), [], "line 4: .*put quotes"),
        (CLEAN.replace("/data/é", "'${UNSET_ROOT}'"), [], r"source\.root: .*UNSET_ROOT is not set"),
        ("", [], "a mapping with a `datasets` key"),
        ("a: &a [*a]", [], "nest 32 deep"),
        ("a: !!python/object/apply:os.getcwd []", [], "line 1"),
        (CLEAN, ["server.port=99999"], r"server\.port: .*65535"),
        (CLEAN, ["server.workers=0"], r"server\.workers"),
        (CLEAN, ["port"], "dotted.key=value"),
        (CLEAN, ["datasets.trian.pipeline.flip=false"], "did you mean 'train'"),
        (CLEAN, ["datasets.train.pad=true", "datasets.train.drop_last=true"], "exclude each other"),
        (CLEAN, ["datasets.train.pipeline.type=no.such:Thing"], "cannot import 'no.such:Thing'"),
        (CLEAN, ["datasets.train.pipeline.type=json:dumps"], "subclass of batchserver.Pipeline"),
        (CLEAN, ["datasets.train.cache.size=lots"], r"cache\.size: must be a size, such as"),
        (CLEAN, ["datasets.train.cache=8GB"], r"cache: .*write \{size: 8GB\}"),
        (CLEAN, ["datasets.train.source=/data"], r"source: .*write \{type: NAME\}"),
        (CLEAN, ["datasets.train.pipeline.num_stages=true"], "num_stages is not a switch"),
        (CLEAN, ["server.workers=yes"], "workers is not a switch"),
        (CLEAN, ["datasets.train.source.version=1.10"], "version is text, .* put quotes"),
        (CLEAN, ["datasets.train.source.root={0..9}.tar"], "two pairs of quotes"),
        (CLEAN, ["resolution=128"], "write the whole key"),
        (CLEAN, ["datasets.trian=null"], "did you mean 'train'"),
        (CLEAN, ["datasets.trian.shuffle=false"], "did you mean 'train'"),
        (CLEAN.replace("  train:", "  train:\xa0"), [], "no-break space"),
    ],
)
def test_a_mistake_gets_one_line_with_its_place_and_fix(tmp_path, text, overrides, message):
    with pytest.raises(ConfigError, match=message) as error:
        load(tmp_path, text, *overrides)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("text", ["/data/run #2", "*", "a: b", "@home", "-", "12:30"])
def test_text_in_an_override_stays_as_typed(tmp_path, text):
    config = load(tmp_path, CLEAN, f"datasets.train.source.root={text}")
    assert config.datasets["train"].sources[0].source.root == text


def test_an_empty_server_section(tmp_path):
    assert load(tmp_path, "server:\n" + CLEAN.partition("\n")[2]).server.port == 50051


def test_every_size_takes_kubernetes_units_and_refuses_a_forgotten_one(tmp_path):
    text = CLEAN.replace("image_folder, root", "webdataset, shards")
    keys = ["server.memory", "datasets.train.cache.size", "datasets.train.source.spool_size"]
    config = load(tmp_path, text, *(f"{key}=2Gi" for key in keys))
    train = config.datasets["train"]
    assert config.server.memory == train.settings.cache.size == train.sources[0].source.spool_size == 2 << 30
    for key in keys:
        with pytest.raises(ConfigError, match=f"{key}: 20 bytes is too little; give a unit"):
            load(tmp_path, text, f"{key}=20")


def test_overrides_know_the_sources_of_a_mixture(tmp_path):
    entry = "{weight: 1, source: {type: jsonl, path: a}}"
    mixed = f"datasets.train.source={{type: mixture, sources: {{web: {entry}, books: {entry}}}}}"
    config = load(tmp_path, CLEAN, mixed, "datasets.train.source.sources.web=null")
    assert [source.name for source in config.datasets["train"].sources] == ["books"]
    with pytest.raises(ConfigError, match="no source 'boks'; did you mean 'books'"):
        load(tmp_path, CLEAN, mixed, "datasets.train.source.sources.boks.weight=2")


@pytest.mark.parametrize(
    ("module", "code", "message"),
    [
        ("faulty", "def f(:", r"faulty\.py:1; correct"),
        ("faulty", "import json\njson.loads('')", r"raised JSONDecodeError: .*faulty\.py:2"),
        ("faulty", "raise SystemExit(2)", r"exits at .*faulty\.py:1; .*__main__"),
        ("./faulty.py", "", "names a file; write package.module:name"),
    ],
)
def test_a_module_that_cannot_be_imported_is_named_with_its_line(
    tmp_path, monkeypatch, module, code, message
):
    (tmp_path / "faulty.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, CLEAN, f"datasets.train.pipeline.type={module}:Thing")


def test_an_unknown_name_suggests_a_preset():
    with pytest.raises(ConfigError, match=r"did you mean 'imagenet_pyramid\.yaml'"):
        load_config("imagenet_pyramids.yaml")


@pytest.mark.parametrize("line", ["token: [sesame]", "token: 'sesame", "token: {sesame: 1}"])
def test_a_mistake_in_a_token_does_not_show_it(tmp_path, line):
    with pytest.raises(ConfigError) as error:
        load(tmp_path, CLEAN.replace("server: {port: 1234, workers: auto}", f"server:\n  {line}"))
    assert "sesame" not in str(error.value).replace(str(tmp_path), "")
