"""The status page in a real browser."""

import base64
import contextlib
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from batchclient import RemoteLoader
from support.ailing import pipeline
from support.images import encoded
from support.servers import Server
from support.status import status_password, status_port
from support.toys import numbers

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

MARKUP = "<img src=x onerror=window.ran=1><i>&amp;"
COLOURS = {f"{MARKUP} number {i}": (10 * i, 240 - 10 * i, 90) for i in range(24)}


@pytest.fixture(scope="module")
def browser():
    offline = [
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=offline)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It stays in its start until the file `gate` is there."""
    folder = tmp_path_factory.mktemp("page")
    (root := folder / "images").mkdir()
    for i, (caption, colour) in enumerate(COLOURS.items()):
        (root / f"<i>{i}.png").write_bytes(encoded(Image.new("RGB", (64, 64), colour), "PNG"))
        (root / f"<i>{i}.txt").write_text(caption)
    squares = {
        "type": "text_image",
        "augmentations": {"resize_smallest_side": 32, "center_crop_h_w": "32, 32"},
    }
    datasets = {
        "train": {"source": {"type": "caption_folder", "root": root}, "pipeline": squares},
        "numbers": numbers(12, bad=[3], open_gate=folder / "gate"),
        "failing": numbers(4, raises=[1]),
        "suspect": pipeline("WarningAboutData"),
    }
    server = Server({"server": {"status_port": 0}, "datasets": datasets}, folder)
    try:
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="module")
def page(browser, server):
    origin, problems = f"http://127.0.0.1:{status_port(server)}/", []
    page = browser.new_context(
        http_credentials={"username": "me", "password": status_password(server)}
    ).new_page()
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda sent: sent.url.startswith((origin, "data:")) or problems.append(sent.url))
    page.goto(origin)
    expect(page.locator("#phase")).to_have_text("starting")
    expect(page.locator("#task")).to_have_text("opening the pipelines")
    (server.config_file.parent / "gate").touch()
    server.wait_until_ready()
    expect(page.locator("#phase")).to_have_text("serving")
    expect(page.locator("#starting")).to_be_hidden()
    yield page
    assert not problems


def assert_no_markup_or_secret(page, server):
    assert page.evaluate("window.ran") is None and page.locator("i, img[src=x]").count() == 0
    assert status_password(server) not in page.content()


def test_ranks_and_rates_appear_without_a_reload(page, server, monkeypatch):
    expect(page.locator("#bottleneck")).to_have_text("idle")
    expect(page.locator("#samples")).to_have_text("0")
    monkeypatch.setattr("socket.gethostname", lambda: MARKUP)
    options = {"batch_size": 3, "world_size": 2, "prefetch": 1}
    with contextlib.ExitStack() as stack:
        for rank in range(2):
            list(stack.enter_context(RemoteLoader(server.address, "numbers", rank=rank, **options)))
        expect(page.locator("[data-name=numbers] .totals")).to_contain_text(
            re.compile(r"\d\d sent · \d replaced")
        )
    expect(page.locator("#samples")).not_to_have_text("0")
    expect(page.locator("#bottleneck")).not_to_have_text("idle")
    expect(page.locator("#stages li")).to_contain_text(["queue", "read", "sample", "collate", "send"])
    expect(page.locator("#clients td:first-child")).to_contain_text(
        [f"rank {r}/2 at {MARKUP}" for r in (0, 1)]
    )
    expect(page.locator("#troubles")).to_contain_text("it is noise")
    expect(page.locator("#doubts")).to_contain_text("suspect: odd <b>models</b>: 1, such as 'model.bin'")
    assert_no_markup_or_secret(page, server)


def test_the_sheets_show_each_image_over_its_own_caption(page, server):
    section, seen = page.locator("[data-name=train]"), []
    for step in range(2):
        if step:
            section.get_by_role("button").click()
        expect(section.locator(".note")).to_contain_text(f"Step {step} ")
        for figure in section.locator("figure").all():
            seen.append(figure.locator(".caption").text_content())
            picture = figure.locator("img")
            expect(picture).to_have_js_property("naturalWidth", 224)
            pixels = Image.open(io.BytesIO(base64.b64decode(picture.get_attribute("src").partition(",")[2])))
            assert np.abs(np.asarray(pixels, int) - COLOURS[seen[-1]]).max() <= 3
            assert re.search(r"<i>(\d+)", figure.locator(".name").text_content())[1] == seen[-1].split()[-1]
    assert sorted(seen) == sorted(COLOURS)
    expect(page.locator("[data-name=numbers] .sheet .warning")).to_have_text(
        ["one of its 2 copies replaces 3: it is noise"] * 2
    )
    expect(page.locator("[data-name=failing] .note")).to_contain_text("KeyError")
    assert_no_markup_or_secret(page, server)


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_wrong_password_shows_nothing(browser, server):
    with browser.new_context(http_credentials={"username": "me", "password": "wrong"}) as context:
        page = context.new_page()
        assert page.goto(f"http://127.0.0.1:{status_port(server)}/").status == 401
        assert page.locator("main").count() == 0


def test_it_says_when_the_server_has_gone(page, server):
    server.kill()
    expect(page.locator("#phase")).to_have_text("unreachable")
