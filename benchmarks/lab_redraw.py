"""Time from moving a slider of the lab to the frame in which the answer has been redrawn.

Needs chromium on PATH. Each move asks a question that the lab has not been asked before. The lab
draws the charts in and near the window, so the page is scrolled to where most of them show, and
the last column is for a window that is tall enough for all.
"""

import shutil
import subprocess
import sys
from statistics import median

from playwright.sync_api import Page, sync_playwright

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
CASES = {
    "FLOP plan": ("flops=1e19", "flops"),
    "FLOP plan, two more laws drawn": ("flops=1e19&overlay=hoffmann&overlay=kaplan", "flops"),
    "FLOP plan, fitted law": ("flops=1e13&law=example:ladder", "flops"),
    "full plan": ("budget=2k&gpu=h100-sxm", "budget"),
    "full plan, deadline and serving": ("budget=20k&gpu=b200&deadline=3w&serve=30B", "budget"),
    "serve": ("view=serve&model=4096x32&concurrency=1", "concurrency"),
}
MOVES = 9
WIDTH, USUAL_HEIGHT, TALL = 1366, 860, 4000
MOVE = """async (name) => {
    const slider = document.querySelector(`form:not([hidden]) [data-name=${name}] [type=range]`);
    const answer = document.getElementById("answer");
    const start = performance.now();
    slider.stepUp();
    slider.dispatchEvent(new Event("input", { bubbles: true }));
    await new Promise((done) => new MutationObserver(
        () => answer.ariaBusy === "false" && done()
    ).observe(answer, { attributeFilter: ["aria-busy"] }));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const total = performance.now() - start;
    if (!answer.querySelector("h1")) throw new Error(answer.textContent);
    const server = performance.getEntriesByType("resource").at(-1).duration;
    return [total, server, answer.querySelectorAll(".plot svg").length];
}"""


def moves(page: Page, address: str, slider: str, height: int) -> list[tuple[float, ...]]:
    """The totals, the server's parts and the counts of charts."""
    page.set_viewport_size({"width": WIDTH, "height": height})
    page.goto(address)
    page.locator("#answer[aria-busy=false]").wait_for(state="attached")
    page.locator("figure").first.evaluate("figure => figure.scrollIntoView()")
    return list(zip(*(page.evaluate(MOVE, slider) for _ in range(MOVES)), strict=True))


def every_case(height: int) -> list[list[tuple[float, ...]]]:
    """In a new lab, since one that has met a question keeps its layouts."""
    command = [sys.executable, "-m", "isocost", "lab", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lab:
        try:
            assert lab.stdout is not None
            address = next(word for word in lab.stdout.readline().split() if "://" in word)
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(
                    executable_path=shutil.which("chromium"), args=QUIET
                )
                page = browser.new_page()
                return [moves(page, f"{address}?{it[0]}", it[1], height) for it in CASES.values()]
        finally:
            lab.terminate()


def main() -> None:
    usual, tall = every_case(USUAL_HEIGHT), every_case(TALL)
    print("| question | charts | median | slowest | median on the server | all charts |")
    print("|---|---|---|---|---|---|")
    for name, (totals, servers, charts), every in zip(CASES, usual, tall, strict=True):
        times = (f"{it:.0f} ms" for it in (median(totals), max(totals), median(servers)))
        whole = f"{median(every[0]):.0f} ms for {every[2][-1]}"
        print(f"| {name} | {charts[-1]} | {' | '.join(times)} | {whole} |")


if __name__ == "__main__":
    main()
