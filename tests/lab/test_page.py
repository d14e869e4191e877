"""The lab's controls, address and downloads, in a real browser."""

import csv
import io
import json
from zipfile import ZipFile

import pytest

import isocost
from isocost.units import format_count


def test_moving_a_control_gives_the_plan_of_the_command_line(lab, printed):
    page = lab.open()
    assert lab.headline == printed("plan --budget 200k --gpu h100")
    bill, chart = (page.locator(it).first.bounding_box() for it in (".bill", "figure"))
    assert bill["y"] < chart["y"] and "chance of passing $200k" in lab.text(".bill")
    page.get_by_label("Dollars, as a slider").press("ArrowLeft")
    lab.type("deadline", "two weeks")
    lab.type("model", "5120x40")
    assert lab.headline == printed(
        "plan --budget 100k --deadline 2w --model 5120x40 --architecture any"
    )


def test_a_recommended_shape_typed_back_is_the_same_plan(lab):
    lab.open("budget=2k&unique_tokens=10B")
    first, shape = lab.headline, json.loads(lab.saved("JSON")[1])["shape"]
    lab.type("model", f"{shape['width']} × {shape['layers']}")
    assert lab.headline == first


def test_the_first_chart_sets_a_typed_shape_against_the_best(lab):
    page = lab.open("budget=200k&unique_tokens=100B&model=4096x32")
    plan = json.loads(lab.saved("JSON")[1])
    dot = page.locator("[data-chart=valley] .role-mark.mark-symbol").last.locator("path")
    page.locator("[data-chart=valley]").scroll_into_view_if_needed()
    dot.hover()
    shown = page.locator("#vg-tooltip-element").inner_text().rpartition(": ")[2]
    extra = plan["cost"]["value"] / plan["best_dense"]["cost"]["value"] - 1
    assert extra > 0.3 and float(shown.rstrip("%")) / 100 == pytest.approx(extra, abs=0.02)


def test_with_a_corpus_limit_the_plan_lies_on_the_contour_of_its_loss(lab):
    chart = lab.open("flops=1e23&unique_tokens=100B").locator("[data-chart=plane]")
    chart.scroll_into_view_if_needed()
    loss = isocost.plan(flops=1e23, unique_tokens="100B").loss
    chart.locator(".labels_shown").get_by_text(f"{round(loss, 2):g}", exact=True).wait_for()
    on_a_contour = """chart => {
        const dot = [...chart.querySelectorAll(".role-mark.mark-symbol path")].at(-1).getCTM();
        return [...chart.querySelectorAll(".mark-line path[stroke='#56b4e9']")].some(line => {
            line.style.strokeWidth = 6;
            const point = new DOMPoint(dot.e, dot.f).matrixTransform(line.getCTM().inverse());
            return line.isPointInStroke(point);
        });
    }"""
    assert chart.evaluate(on_a_contour)


def test_sliders_follow_what_is_typed(lab):
    page = lab.open("flops=1e22")
    slider = page.get_by_label("FLOPs, as 6ND, as a slider")
    lab.type("flops", "12,000,000T")
    lab.settled()
    slider.press("ArrowRight")
    assert lab.settings == {"flops": "3e19"} and lab.control("flops").input_value() == "3e19"


def test_each_goal_keeps_its_own_settings(lab):
    lab.open("budget=1k&gpu=b200&price=7&model=1024x8")
    first = lab.settings
    lab.goal("FLOPs")
    assert lab.settings == {"flops": "1e22"}
    lab.goal("Budget")
    assert lab.settings == first
    lab.goal("My GPUs")
    lab.type("gpus", "2")
    assert (
        lab.settings.keys() - first.keys() == {"gpus", "deadline"} and "budget" not in lab.settings
    )
    lab.goal("Budget")
    assert lab.settings == first


def test_a_price_stays_with_its_gpu(lab):
    lab.open("view=serve&model=1024x8&gpu=b200&price=7")
    lab.control("gpu").select_option("h100-sxm")
    assert "price" not in lab.settings and lab.control("price").input_value() == ""
    lab.control("gpu").select_option("b200")
    assert lab.settings["price"] == "7" and "$7.00 a GPU-hour" in lab.text("#answer dl")


def test_a_budget_goes_with_a_target_and_folded_settings_show(lab, printed):
    lab.open("budget=5k&target-loss=2.6&spot&price=2&gpu=a100&model=2048x16")
    asked = "plan --budget 5k --target-loss 2.6 --spot --price 2 --gpu a100 --model 2048x16"
    assert lab.headline == printed(asked)
    shown = [lab.control(it).input_value() for it in ("budget", "target_loss", "gpu")]
    assert shown == ["5k", "2.6", "a100"] and lab.control("spot").is_checked()
    assert all(lab.control(it).is_visible() for it in ("budget", "target_loss", "spot"))


def test_a_setting_can_be_repeated(lab, printed):
    lab.open("budget=1k&gpu=a100&model=1024x8").get_by_label("Another value for GPU").click()
    lab.control("gpu").last.select_option("b200")
    assert lab.headline == printed("plan --budget 1k --gpu a100 --gpu b200 --model 1024x8")
    lab.control("gpu").first.focus()
    lab.control("gpu").first.select_option("")
    assert lab.settings["gpu"] == "b200" and lab.control("gpu").count() == 1


def test_the_address_drops_no_setting(lab, cli):
    lab.open("target_loss=2.2&deadline=1h&gpus=8")
    assert cli("plan --target-loss 2.2 --deadline 1h --gpus 8").status == 2
    assert "“Deadline”" in lab.refusal and lab.control("gpus").input_value() == "8"
    lab.open("flop=1e21&serve=1T")
    assert "Did you mean flops?" in lab.refusal
    lab.press("Use flops")
    assert lab.settings == {"flops": "1e21", "serve": "1T"} and "Train" in lab.headline


def test_back_and_forward_bring_controls_and_answer_along(lab):
    page = lab.open("flops=1e22")
    first = lab.headline
    lab.control("flops").clear()
    lab.control("flops").press_sequentially("1e20")
    lab.control("law").select_option("hoffmann")
    last = lab.headline
    page.go_back()
    assert lab.settings == {"flops": "1e20"} and "hoffmann" not in lab.text(".source")
    page.go_back()
    assert (lab.headline, lab.control("flops").input_value()) == (first, "1e22")
    page.go_forward()
    page.go_forward()
    assert (lab.headline, lab.control("law").input_value()) == (last, "hoffmann")


def test_a_refusal_marks_its_control_and_leads_to_it(lab, cli):
    page = lab.open("flops=1e22")
    lab.type("flops", "lots")
    for_the_lab = cli("plan --flops lots").err.replace("--flops", "“FLOPs, as 6ND”")
    assert f"isocost: {lab.refusal}\n" == for_the_lab and lab.faulty == ["flops"]
    page.get_by_role("alert").get_by_role("button").click()
    page.keyboard.press("Control+A")
    page.keyboard.type("1e21")
    assert "Train" in lab.headline and lab.faulty == []
    assert "Give “Unique tokens”" in lab.text("#answer") and lab.settings == {"flops": "1e21"}


def test_a_download_during_a_recompute_is_the_new_plan(lab, cli):
    page, held = lab.open("flops=1e22"), []
    page.route("**/answer?*", lambda route: held.append(route))
    lab.control("flops").fill("1e20")
    name, content = lab.saved("JSON")
    assert (name, json.loads(content)) == ("plan.json", cli("plan --flops 1e20 --json").json)
    assert lab.saved("Command") == ("plan.sh", b"isocost plan --flops 1e20\n")
    assert page.locator("#answer.stale").count() == 1
    held[0].continue_()
    assert f"<h1>{lab.headline}</h1>" in lab.saved("Report")[1].decode()


def test_the_next_step_is_a_button_and_ends_in_launch_files(lab):
    lab.open("budget=1k&model=1024x8")
    lab.press("Set “Confidence” to 0.9")
    assert lab.settings["confidence"] == "0.9"
    name, content = lab.saved("Launch files")
    assert name == "launch.zip"
    assert json.loads(ZipFile(io.BytesIO(content)).read("config.json"))["hidden_size"] == 1024


def test_a_pinned_plan_is_compared_with_the_next(lab):
    page = lab.open("flops=1e20")
    lab.press("Pin this plan")
    lab.type("flops", "1e22")
    page.reload()
    rows = {it.split("\t")[0]: it.split("\t")[1:] for it in lab.text(".wide tbody").splitlines()}
    small, large = (isocost.plan(flops=it) for it in (1e20, 1e22))
    assert rows["“FLOPs, as 6ND”"][:2] == ["1e20", "1e22"]
    assert rows["parameters"][2] == f"{large.params / small.params - 1:+.1%}"
    lab.control("law").select_option("hoffmann")
    assert "by other laws" in lab.text(".wide tbody")
    lab.press("Unpin")
    assert lab.settings == {"flops": "1e22", "law": "hoffmann"}


def test_serve_answers_and_saves_numbers_under_its_own_name(lab, printed):
    lab.open("flops=1e20")
    lab.press("Serve")
    lab.type("latency_ms", "20")
    assert lab.headline == printed("serve 4096x32 --latency-ms 20")
    name, content = lab.saved("CSV")
    (row,) = csv.DictReader(io.StringIO(content.decode()))
    expected = isocost.serve("4096x32", latency_ms=20).rows[0].output_tokens_per_s.value
    assert name == "serve.csv" and float(row["output_tokens_per_s"]) == pytest.approx(expected)
    lab.press("Plan")
    assert lab.settings == {"flops": "1e20"}


def test_an_overlaid_law_keeps_its_colour_and_its_own_size(lab):
    def legend():
        chart = lab.settled().locator("[data-chart=best-size]")
        chart.scroll_into_view_if_needed()
        entries = chart.locator(".role-legend-symbol path")
        entries.first.wait_for(state="attached")
        looks = entries.evaluate_all("all => all.map(it => it.getAttribute('stroke'))")
        return dict(
            zip(chart.locator(".role-legend-label").all_text_contents(), looks, strict=True)
        )

    page = lab.open("flops=1e22&overlay=hoffmann&overlay=kaplan&overlay=llama3")
    before = legend()
    page.get_by_role("checkbox", name="hoffmann").uncheck()
    assert legend().items() < before.items() and len(set(before.values())) == 4
    assert f"kaplan: {format_count(isocost.plan(flops=1e22, law='kaplan').params)}" in before


def test_a_chart_prints_alone(lab):
    page = lab.open("flops=1e22")
    page.evaluate("() => { window.print = () => (window.printed = true); }")
    page.locator("[data-chart=plane] [data-format=pdf]").click()
    page.wait_for_function("() => window.printed")
    assert page.pdf(prefer_css_page_size=True).count(b"/MediaBox") == 1
    assert page.locator("#printed").count() == 0


def test_the_views_fit_a_phone(lab):
    lab.page.set_viewport_size({"width": 360, "height": 740})
    page = lab.open("flops=1e22")
    for view in ("Fit", "Compare", "Serve", "Plan"):
        lab.press(view)
        lab.settled().locator(".plot").first.scroll_into_view_if_needed()
        page.locator(".plot svg").first.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
