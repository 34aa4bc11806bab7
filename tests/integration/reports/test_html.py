"""The HTML report, rendered by Chromium."""

import math
from itertools import combinations

import gguf
import pytest
from playwright.sync_api import sync_playwright

from samebits._verify.core.checks import Chart, Check, Report, Table
from samebits._verify.core.codes.files import FileCode
from samebits._verify.reports.html import render_html
from tests.support.cli import run_samebits
from tests.support.models import flip_bit
from tests.support.prerequisites import require_program
from tests.support.reports import ESCAPED_TEXT, build_hostile_report

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    path = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens report.html. The page must make no other request and log no error."""
    events, page = [], browser.new_page(viewport={"width": 1200, "height": 800})
    for name in ("request", "console", "pageerror", "dialog"):
        page.on(name, lambda event: events.append(getattr(event, "url", event)))

    def open_page(report=None):
        if report is not None:
            (tmp_path / "report.html").write_text(render_html(report), encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_page
    page.close()
    assert set(events) == {(tmp_path / "report.html").as_uri()}


def get_center_x(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


def test_passing_release(open_report, released_once, tmp_path):
    assert (
        run_samebits(
            "verify", released_once.output_directory / "manifest.json", "--html", tmp_path / "report.html"
        ).exit_code
        == 0
    )
    page = open_report()
    assert page.text_content("#verdict") == "verified"
    assert page.locator("#findings, .cell.mismatch, .cell.unchecked, script").count() == 0
    assert page.locator(".map", has_text="tiny-Q8_0.gguf").locator(".cell.ok").count() == 21

    nodes = {node.locator(".name").text_content(): node.bounding_box() for node in page.locator(".node").all()}
    chain = [nodes[name]["x"] for name in ("model", "bf16", "q8_0", "imatrix", "mix", "score-mix")]
    assert chain == sorted(set(chain))
    for a, b in combinations(nodes.values(), 2):
        assert abs(a["x"] - b["x"]) > a["width"] or abs(a["y"] - b["y"]) > a["height"]

    passed, failed = (page.locator(".gate", has_text=word).locator(".comparison").first for word in ("PASS", "FAIL"))
    assert get_center_x(passed.locator("circle")) < get_center_x(passed.locator(".threshold"))
    assert get_center_x(failed.locator("circle")) > get_center_x(failed.locator(".threshold"))

    claims = page.locator("#depth tr", has_text="tiny-Q8_0.gguf").first.locator(".claims", has_text="ok, verify")
    assert not claims.is_visible()
    page.click("#depth summary:text-is('tiny-Q8_0.gguf')")
    assert "tensor blk.{0-1}.attn_q.weight" in claims.inner_text()


def test_failing_release_in_both_themes_and_narrow_viewport(open_report, released, tmp_path):
    model = released.output_directory / "tiny-Q8_0.gguf"
    flip_bit(
        model,
        next(tensor.data_offset for tensor in gguf.GGUFReader(model).tensors if tensor.name == "blk.1.ffn_up.weight"),
    )
    (released.output_directory / "tiny-BF16.gguf").unlink()
    assert (
        run_samebits(
            "verify", released.output_directory / "manifest.json", "--html", tmp_path / "report.html"
        ).exit_code
        == 1
    )
    page = open_report()
    assert page.text_content("#verdict") == "MISMATCH"
    assert page.locator(".cell.mismatch").all_text_contents() == ["blk.1.ffn_up.weight: Q8_0, mismatch"]
    assert page.locator(".map", has_text="tiny-BF16.gguf").locator(".cell.unchecked").count() == 21
    assert page.locator(".node.mismatch .name").all_text_contents() == ["q8_0"]
    assert page.locator(".node.unchecked .name").all_text_contents() == ["bf16"]

    def get_brightness(css_property):
        color = page.evaluate(f"getComputedStyle(document.body).{css_property}")
        return sum(map(int, color[4:-1].split(","))) / 3

    assert get_brightness("backgroundColor") > 200 and get_brightness("color") < 50
    page.emulate_media(color_scheme="dark")
    assert get_brightness("color") > 200 and get_brightness("backgroundColor") < 50
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_escapes_names(open_report):
    page = open_report(build_hostile_report())
    assert page.locator("script, img, a, [onerror]").count() == 0
    for selector in ("h1", ".finding .subject", ".gate h3 span", ".chart h2", "polyline title", "td"):
        assert page.locator(selector).first.text_content() == ESCAPED_TEXT
    assert "<script>" in page.text_content(".node title")


def test_downsampling_preserves_spikes(open_report, tmp_path):
    lines = {f"worker {n}": [(step, 1 + n / 50) for step in range(5000)] for n in range(50)}
    lines["worker 0"][1234:1236] = [(1234, 9.0), (1235, math.nan)]
    charts = [Chart("Loss", "step", "nats", lines), Chart("One", "", "", {"p": [(1, 0)]}), Chart("None", "", "", {})]
    page = open_report(
        Report(
            "r",
            [Check(code=FileCode.SIZE, subject="log", claim="size", status="ok")],
            tables=[Table("T", ["a"], [["1"]])],
            charts=charts,
        )
    )
    assert page.locator(".chart h2").all_text_contents() == ["Loss", "One"]
    assert page.locator("polyline").count() == 51
    spike, plot = (page.locator("polyline").first.bounding_box(), page.locator(".plot").first.bounding_box())
    assert spike["height"] > 0.7 * plot["height"]
    page.hover(".chart li:text-is('worker 7')")
    opaque_flags = page.eval_on_selector_all(
        ".dense polyline", "all => all.map(x => +getComputedStyle(x).opacity > 0.5)"
    )
    assert opaque_flags == [n == 7 for n in range(50)]
    assert (tmp_path / "report.html").stat().st_size < 200_000
