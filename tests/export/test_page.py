"""The HTML report of a model with 400 layers, in a real browser."""

import os
import shutil

import pytest
from large_models import transformer
from made_up import ODD_NAMES, profile_of
from playwright.sync_api import sync_playwright

NAMES = "tbody bdi:visible"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None and not os.environ.get("LAYERCLOCK_REQUIRE_BROWSER"):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, tmp_path):
    """A page must raise no error, open no dialog and fetch nothing."""
    troubles, path = [], tmp_path / "report.html"

    def open_page(profile, group=None, **options):
        profile.save(path)
        page = browser.new_page(offline=True, **options)
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda what: troubles.append(what))
        page.on("request", lambda it: it.url == path.as_uri() or troubles.append(it.url))
        page.goto(path.as_uri())
        if group is not None:
            page.set_checked("#group", group)
        return page

    yield open_page
    assert troubles == []


@pytest.fixture(scope="module")
def large():
    paths = [f"block_{block}/layer_{layer}" for block in range(40) for layer in range(9)]
    costs = {f"forward {path}": 1 for path in paths} | {"loss": 2}
    costs |= {f"backward {path}": 2 for path in reversed(paths)}
    return profile_of(costs | {"backward block_17/layer_4": 300}, parents=True)


def test_it_opens_folded_and_unfolds(open_page, large):
    page = open_page(large, group=False)
    assert page.locator("#layers tbody tr").count() == len(large.layers) == 400
    assert page.locator(NAMES).count() == 40
    assert "block_17/layer_4" in page.inner_text(".verdict")
    page.click('[data-path="block_3"] button')
    assert page.locator(NAMES).all_inner_texts()[3:6] == ["block_3", "layer_0", "layer_1"]
    page.click('[data-path="block_3"] button')
    assert page.locator(NAMES).count() == 40


def test_sorting_keeps_children_under_their_parents(open_page, large):
    page = open_page(large, group=False)
    page.click('[data-path="block_17"] button')
    page.click("#layers thead >> text=Backward")
    assert page.locator(NAMES).all_inner_texts()[:3] == ["block_17", "layer_4", "layer_0"]
    page.click("#layers thead >> text=Backward")
    assert page.locator(NAMES).all_inner_texts()[-1] == "layer_4"
    page.click("#layers thead >> text=Backward")
    assert page.locator(NAMES).all_inner_texts()[:2] == ["block_0", "block_1"]


def test_filter_reaches_into_folded_blocks(open_page, large):
    page = open_page(large, group=False)
    page.fill("#filter", "block_17/layer_4")
    assert page.locator(NAMES).all_inner_texts() == ["block_17", "layer_4"]


def test_bars_and_the_timeline_are_to_scale(open_page, large):
    page = open_page(large, group=False)

    def width(selector):
        return page.locator(selector).bounding_box()["width"]

    row = '[data-path="block_17"] .bars'
    assert width(f"{row} .backward") / width(f"{row} .forward") == pytest.approx(316 / 9, rel=0.03)
    span = '#timeline [title^="block_17/layer_4 backward"]'
    narrow = width(span)
    assert narrow / width("#timeline") == pytest.approx(0.3 / large.step.median, rel=0.01)
    page.fill("#zoom", "2")
    assert width(span) == pytest.approx(4 * narrow, rel=0.01)


def test_it_reads_whole_without_scripts_and_fits_a_phone(open_page, large):
    page = open_page(
        large, False, java_script_enabled=False, viewport={"width": 390, "height": 800}
    )
    assert page.locator(NAMES).count() == 400
    assert page.locator("body").bounding_box()["width"] <= 390


def test_names_stay_text(open_page):
    page = open_page(profile_of({f"forward {name}": 1 for name in ODD_NAMES}))
    assert page.locator(NAMES).all_inner_texts() == ODD_NAMES
    assert page.locator("img").count() == 0


def test_a_large_model_opens_grouped(open_page):
    page = open_page(transformer({"blocks/7/mlp/fc2": 6}))
    names = page.locator(NAMES)
    assert names.all_inner_texts()[:4] == ["blocks/* ×12", "blocks/*/attn ×12", "qkv ×12", "(own)"]
    assert "Out of line: blocks/7/mlp/fc2" in page.inner_text(".warning")
    page.click("#groups thead >> text=Share")
    assert names.all_inner_texts()[1:3] == ["blocks/*/mlp ×12", "fc2 ×12"]
    page.fill("#filter", "7/mlp/fc2")
    assert names.all_inner_texts() == ["blocks/* ×12", "blocks/*/mlp ×12", "fc2 ×12"]
    page.uncheck("#group")
    assert names.all_inner_texts() == ["blocks", "7", "mlp", "fc2"]


def test_long_names_leave_shares_and_bars_in_sight(open_page):
    outer, inner = "convnext_tiny_stage_0_block_0_pointwise_conv_1" * 2, "x" * 90
    page = open_page(
        profile_of({f"forward {outer}": 63, f"forward {outer}/{inner}": 32, "loss": 5})
    )
    for width in (1920, 1000, 400):
        page.set_viewport_size({"width": width, "height": 800})
        box = page.locator("#layers .scroll")
        assert box.evaluate("box => box.scrollWidth - box.clientWidth") == 0
        track = page.locator(".bars div").first.bounding_box()["width"]
        bars = [each.bounding_box()["width"] for each in page.locator(".bars .forward").all()]
        assert track >= 50
        assert [each / track for each in bars] == pytest.approx([0.95, 0.32, 0.63], abs=0.01)
