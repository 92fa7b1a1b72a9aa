"""The manual's examples run, its links lead somewhere, and it lists every command and argument.

The examples of the pages on pipelines, frameworks and deployment are run beside the tests of those.
"""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from torch.utils.data import IterableDataset

from batchclient import RemoteLoader
from batchserver import LocalLoader, cli
from batchserver.config.files import load_config
from support.images import write_image_folder
from support.pipeline_data import write_layouts
from support.servers import running_server

ROOT = Path(__file__).parents[1]
SERVER = ROOT / "server/batchserver"
CLIENT = ROOT / "client/batchclient"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "benchmarks/README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    found = write_layouts(tmp_path_factory.mktemp("data"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**found, "VALIDATION_ROOT": found["IMAGENET_ROOT"]}.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def server(variables, tmp_path_factory):
    with running_server(
        load_config("imagenet_pyramid.yaml").document, tmp_path_factory.mktemp("server")
    ) as it:
        yield it


@pytest.mark.parametrize(
    "page",
    [
        "docs/reference/loader.md",
        "docs/reference/commands.md",
        "docs/reference/configuration.md",
    ],
)
def test_examples_run(page, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    blocks = [block for block in _BLOCK.findall((ROOT / page).read_text()) if block[0] != "console"]
    assert blocks
    for language, text in blocks:
        text = text.replace("127.0.0.1:50051", server.address)
        if language == "yaml":
            Path("config.yaml").write_text(text)
            assert cli.main(["check", "--config", "config.yaml", "--batch-size", "2"]) == 0
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                program, *words = shlex.split(line, comments=True)
                brief = ["--seconds", "0.2"] if words[0] in ("bench", "plan") else []
                assert program == "batchserver" and cli.main([*words, *brief]) == 0
                assert all(Path(word).stat().st_size for word in words if word.endswith((".png", ".pt")))
        else:
            assert language == "python"
            exec(text, namespace)
            namespace["loader"].close()


def test_the_readme_moves_a_data_loader_to_a_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("IMAGENET_ROOT", str(write_image_folder(tmp_path / "images", 2, 16)))
    # The README uses the module that the guide shows.
    module = _BLOCK.findall((ROOT / "docs/guides/dataloader.md").read_text())[0][1]
    Path("my_data.py").write_text(module)
    local, commands, remote, _ = (text for _, text in _BLOCK.findall((ROOT / "README.md").read_text()))
    init, serve = (shlex.split(line, comments=True)[1:] for line in commands.splitlines())
    assert serve == ["--config", init[-1]]

    namespace = {"data_loader": runpy.run_path("my_data.py")["training_loader"]()}
    exec(local, namespace)
    with namespace["loader"] as loader:
        expected = torch.cat([images for images, _ in loader])
    assert cli.main(init) == 0
    with running_server(load_config(init[-1]).document, tmp_path) as server:
        exec(remote.replace("127.0.0.1:50051", server.address), namespace)
        with namespace["loader"] as loader:
            assert torch.equal(next(iter(loader))[0], expected)


def test_the_worked_example_gives_the_records_that_it_shows():
    page = (ROOT / "docs/internals/concepts.md").read_text()
    namespace = {}
    for _, text in _BLOCK.findall(page):
        exec(text, namespace)

    shown = re.search(r"^    record ([\d ]+)", page, re.MULTILINE)[1].split()
    with LocalLoader(namespace["numbers"], batch_size=len(shown), shuffle=True, seed=42) as loader:
        assert next(iter(loader)).tolist() == [int(number) for number in shown]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", file.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", _BLOCK.sub("", page.read_text())
    ):
        file = page.parent / target if target else page
        assert file.exists() and (not anchor or anchor in anchors(file)), f"{target}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[\w/-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {str(page.relative_to(ROOT)) for page in (ROOT / "docs").rglob("*.md")}


@pytest.mark.parametrize("page", ["internals/architecture.md", "internals/contributing.md"])
def test_the_paths_and_names_for_contributors_are_in_the_code(page):
    folders = [ROOT, SERVER, CLIENT, CLIENT / "network/policy"]
    spans = re.findall(r"`([^`\n]+)`", _BLOCK.sub("", (ROOT / "docs" / page).read_text()))
    paths = [span for span in spans if re.fullmatch(r"\w[\w/]*(/|\.py|\.sh|\.proto|\.toml)", span)]
    assert paths
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []

    source = "\n".join(file.read_text() for package in (SERVER, CLIENT) for file in package.rglob("*.py"))
    names = {span for span in spans if span.isidentifier()} - {"mypy"}
    assert names - set(re.findall(r"\w+", source)) == set()


def test_the_architecture_has_the_layers_of_the_import_contract():
    contract = (ROOT / "pyproject.toml").read_text().partition('containers = ["batchserver"]')[2]
    layers = re.findall(r'"(.*)"', re.search(r"^layers = \[(.*?)\]", contract, re.MULTILINE | re.DOTALL)[1])
    section = (
        (ROOT / "docs/internals/architecture.md")
        .read_text()
        .partition("## The server")[2]
        .partition("###")[0]
    )
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert [" | ".join(re.findall(r"`(\w+)", cell)) for cell in first_cells] == layers


def documented(page):
    return set(re.findall(r"`(\w+)", (ROOT / "docs" / page).read_text()))


def test_every_command_is_documented():
    text = (ROOT / "docs/reference/commands.md").read_text()
    assert [name for name in cli.COMMANDS if f"`batchserver {name}`" not in text] == []


def test_all_of_the_loader_is_documented(server):
    inherited = dir(IterableDataset)
    with RemoteLoader(server.address, batch_size=2) as loader:
        next(iter(loader))
        members = {name for name in dir(loader) if not name.startswith("_") and name not in inherited}
        names = {
            *inspect.signature(RemoteLoader).parameters,
            *members,
            *loader.stats(),
            *vars(loader.last_batch),
        }
    assert names - documented("reference/loader.md") == set()
