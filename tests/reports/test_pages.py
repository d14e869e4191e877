"""Reports in a real browser."""

import csv
import io
import re
from itertools import combinations

import pytest

import isocost

FEWEST_CHARTS = {
    **dict.fromkeys(("plan", "textbook", "rule", "fit", "compare", "speed", "tasks"), 3),
    **dict.fromkeys(("speeds", "calibrate", "rates", "runs"), 1),
}
TEXT_BOXES = """plot => [...plot.querySelectorAll("svg text")]
    .filter(it => it.textContent && it.getAttribute("opacity") !== "0" && !it.closest(".halos"))
    .map(it => ({text: it.textContent, ...it.getBoundingClientRect().toJSON()}))"""


@pytest.fixture
def open_report(page, results, tmp_path):
    def open_it(name):
        path = tmp_path / f"{name}.html"
        isocost.report(results[name]).save(path)
        page.goto(path.as_uri())
        page.wait_for_function("() => !document.querySelector('.plot:not(:has(svg text))')")
        return page

    return open_it


def saved(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.path().read_bytes()


def overlapping(boxes):
    def shared(a, b, start, end):
        return min(a[end], b[end]) - max(a[start], b[start])

    pairs = combinations(boxes, 2)
    touching = (
        it for it in pairs if min(shared(*it, "left", "right"), shared(*it, "top", "bottom")) > 2
    )
    return [(a["text"], b["text"]) for a, b in touching]


@pytest.mark.parametrize("name", FEWEST_CHARTS)
def test_every_view_draws_offline_and_fits_a_phone(open_report, results, name):
    page = open_report(name)
    assert page.locator("h1").inner_text() == results[name].summary().headline
    assert page.locator(".plot svg").count() >= FEWEST_CHARTS[name]
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(
            "() => [...document.querySelectorAll('.plot')].every(plot => "
            "Math.abs(plot.firstChild?.getAttribute('width') - plot.clientWidth) < 40)"
        )
        assert page.evaluate("document.documentElement.scrollWidth") == width
        for plot in page.locator(".plot").all():
            assert overlapping(plot.evaluate(TEXT_BOXES)) == []
    for view in page.locator(".switch input:not(:checked)").all()[::-1]:
        view.dispatch_event("click")
    assert page.locator(".plot:not(:has(svg text))").count() == 0
    assert page.faults == []
    assert page.fetched == [page.url]


def test_the_keyboard_switches_the_clock(open_report):
    page = open_report("compare")
    chart = page.locator("[data-chart=curves]")
    assert "Cost so far" in chart.locator("svg").text_content()
    for key in ("Tab", "Tab", "Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    chart.get_by_text("Time so far").wait_for()
    page.keyboard.press("ArrowRight")
    chart.get_by_text("Tokens so far").wait_for()


def test_the_page_saves_charts(open_report):
    page = open_report("textbook")
    button = page.locator("[data-chart=valley]").locator
    svg, png, pdf = (saved(page, button(f"[data-format={it}]")) for it in ("svg", "png", "pdf"))
    assert svg.startswith(b"<svg") and b"What another size would cost" in svg
    assert png.startswith(b"\x89PNG") and int.from_bytes(png[16:20]) > 1200
    index = pdf[int(pdf.split()[-2]) :]
    assert pdf.startswith(b"%PDF") and index.startswith(b"xref")
    offsets = re.findall(rb"(\d{10}) 00000 n", index)
    assert [pdf[int(at) :].split()[:3] for at in offsets] == [
        [b"%d" % number, b"0", b"obj"] for number in range(1, 6)
    ]
    assert page.faults == []


def test_names_stay_text_in_the_page_and_its_csv(open_report):
    page = open_report("compare")
    assert page.locator("td b, svg b, h1 b, figure b").count() == 0
    for where in ("table", "[data-chart=bills] svg"):
        assert "</script><b>" in page.locator(where).first.text_content()
    page.locator("[data-chart=bills] .role-mark.mark-symbol path").first.hover()
    assert page.locator("#vg-tooltip-element").inner_text().startswith("</script><b>\nCost: $")
    text = saved(page, page.locator("[data-csv]").first).decode("utf-8-sig")
    assert [row[0] for row in csv.reader(io.StringIO(text))] == [
        "shape",
        "</script><b>",
        "'=1+1",
        "plain",
    ]


def test_a_report_draws_inside_a_notebook(page, results):
    page.set_content(isocost.report(results["textbook"])._repr_html_())
    page.frame_locator("iframe").locator(".plot svg").nth(2).wait_for()
    assert page.faults == []
