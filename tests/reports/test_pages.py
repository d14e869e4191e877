"""Reports in a real browser."""

import csv
import io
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


@pytest.mark.parametrize("width", [1280, 700, 360])
def test_the_plan_and_its_rivals_are_labelled_at_any_width(page, results, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.set_content(isocost.report(results["plan"], overlay=["hoffmann", "kaplan"]).to_html())
    page.wait_for_function("() => !document.querySelector('.plot:not(:has(svg text))')")
    labels = {
        name: page.locator(f"[data-chart={name}] .labels_shown").text_content()
        for name in ("best-size", "valley", "deadline", "budget", "serving", "plane", "power-laws")
    }
    assert [name for name, text in labels.items() if "this plan" not in text] == []
    legend = page.locator("[data-chart=best-size] .role-legend").text_content()
    assert "hoffmann: " in legend and "kaplan: " in legend


def test_the_keyboard_switches_the_clock(open_report):
    page = open_report("compare")
    chart = page.locator("[data-chart=curves]")
    assert "Cost so far" in chart.locator("svg").text_content()
    chart.get_by_role("button").last.focus()
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    chart.get_by_text("Time so far").wait_for()
    page.keyboard.press("ArrowRight")
    chart.get_by_text("Tokens so far").wait_for()


def test_the_page_saves_charts(open_report):
    page = open_report("textbook")
    button = page.locator("[data-chart=valley]").locator
    svg, png = (saved(page, button(f"[data-format={it}]")) for it in ("svg", "png"))
    assert svg.startswith(b"<svg") and b"What another size would cost" in svg
    assert png.startswith(b"\x89PNG") and int.from_bytes(png[16:20]) > 1200
    assert page.faults == []


def test_the_pdf_button_prints_that_chart_alone_as_vectors(open_report):
    page = open_report("textbook")
    title = page.title()
    page.evaluate("() => { window.print = () => (window.printed = document.title); }")
    page.locator("[data-chart=valley] [data-format=pdf]").click()
    page.wait_for_function("() => window.printed === 'valley'")
    page.emulate_media(media="print")
    assert page.locator("svg:visible").count() == 1 and page.locator("h1").is_hidden()
    assert "What another size would cost" in page.locator("svg:visible").text_content()
    pdf = page.pdf(prefer_css_page_size=True)
    assert pdf.count(b"/MediaBox") == 1 and b"/Font" in pdf and b"/Subtype /Image" not in pdf
    assert page.locator("h1").is_visible() and page.title() == title
    assert page.faults == []


def test_printed_charts_keep_text_of_8_points(open_report):
    page = open_report("textbook")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    # A4 within margins of 1.5 cm.
    page.add_style_tag(content="body { width: 18cm; }")
    page.emulate_media(media="print")
    points = page.locator(".plot svg text").evaluate_all(
        "all => all.map(it => 0.75 * parseFloat(it.getAttribute('font-size')) * it.getCTM().a)"
    )
    assert len(points) > 40 and min(points) >= 8


def test_a_report_follows_a_dark_theme_on_screen_only(open_report):
    def lightness():
        colour = page.evaluate("getComputedStyle(document.querySelector('.card')).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0])

    page = open_report("textbook")
    page.emulate_media(color_scheme="dark")
    assert lightness() < 50
    page.emulate_media(media="print")
    assert lightness() == 255


def test_each_view_of_a_chart_saves_under_its_own_name(open_report):
    chart = open_report("compare").locator("[data-chart=curves]")
    chart.get_by_label("hours").check()
    with chart.page.expect_download() as download:
        chart.locator("[data-format=svg]").click()
    assert download.value.suggested_filename == "curves-hours.svg"


def test_a_page_with_no_charts_leaves_vega_out_and_saves_its_tables(page):
    html = isocost.report(isocost.gpus()).to_html()
    page.set_content(html)
    assert b"h100" in saved(page, page.locator("[data-csv]").first)
    assert len(html) < 50_000 and page.faults == []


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


@pytest.mark.parametrize("shown", [isocost.report, lambda result: result], ids=["report", "result"])
def test_a_report_draws_inside_a_notebook(page, results, shown):
    page.set_content(shown(results["textbook"])._repr_html_())
    page.frame_locator("iframe").locator(".plot svg").nth(2).wait_for()
    assert page.faults == []
