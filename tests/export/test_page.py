"""The HTML report of a model with 400 layers, in a real browser."""

import os
import shutil

import pytest
from made_up import ODD_NAMES, profile_of
from playwright.sync_api import sync_playwright

NAMES = "tbody tr:not([hidden]) bdi"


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

    def open_page(profile, **options):
        profile.save(path)
        page = browser.new_page(offline=True, **options)
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda what: troubles.append(what))
        page.on("request", lambda it: it.url == path.as_uri() or troubles.append(it.url))
        page.goto(path.as_uri())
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
    page = open_page(large)
    assert page.locator("tbody tr").count() == len(large.layers) == 400
    assert page.locator(NAMES).count() == 40
    assert "block_17/layer_4" in page.inner_text(".verdict")
    page.click('[data-path="block_3"] button')
    assert page.locator(NAMES).all_inner_texts()[3:6] == ["block_3", "layer_0", "layer_1"]
    page.click('[data-path="block_3"] button')
    assert page.locator(NAMES).count() == 40


def test_sorting_keeps_children_under_their_parents(open_page, large):
    page = open_page(large)
    page.click('[data-path="block_17"] button')
    page.click("thead >> text=Backward")
    assert page.locator(NAMES).all_inner_texts()[:3] == ["block_17", "layer_4", "layer_0"]
    page.click("thead >> text=Backward")
    assert page.locator(NAMES).all_inner_texts()[-1] == "layer_4"
    page.click("thead >> text=Backward")
    assert page.locator(NAMES).all_inner_texts()[:2] == ["block_0", "block_1"]


def test_filter_reaches_into_folded_blocks(open_page, large):
    page = open_page(large)
    page.fill("#filter", "block_17/layer_4")
    assert page.locator(NAMES).all_inner_texts() == ["block_17", "layer_4"]


def test_bars_and_the_timeline_are_to_scale(open_page, large):
    page = open_page(large)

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
    page = open_page(large, java_script_enabled=False, viewport={"width": 390, "height": 800})
    assert page.locator(NAMES).count() == 400
    assert page.locator("body").bounding_box()["width"] <= 390


def test_names_stay_text(open_page):
    page = open_page(profile_of({f"forward {name}": 1 for name in ODD_NAMES}))
    assert page.locator(NAMES).all_inner_texts() == ODD_NAMES
    assert page.locator("img").count() == 0
