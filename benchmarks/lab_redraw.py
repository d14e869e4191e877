"""Time from moving a slider of the lab to the frame in which every chart has been redrawn.

Needs chromium on PATH. Each move asks a question that the lab has not been asked before.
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
}
MOVES = 9
MOVE = """async (name) => {
    const slider = document.getElementById(`plan-${name}`).nextElementSibling;
    const answer = document.getElementById("answer");
    const start = performance.now();
    slider.stepUp();
    slider.dispatchEvent(new Event("input", { bubbles: true }));
    await new Promise((done) => new MutationObserver(
        () => answer.getAttribute("aria-busy") === "false" && done()
    ).observe(answer, { attributeFilter: ["aria-busy"] }));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const total = performance.now() - start;
    if (answer.inert) throw new Error(document.getElementById("error").textContent);
    const server = performance.getEntriesByType("resource").at(-1).duration;
    return [total, server, answer.querySelectorAll(".plot svg").length];
}"""


def measure(page: Page, address: str, slider: str) -> str:
    page.goto(address)
    page.locator("#answer[aria-busy=false]").wait_for(state="attached")
    totals, servers, charts = zip(*(page.evaluate(MOVE, slider) for _ in range(MOVES)), strict=True)
    times = (f"{each:.0f} ms" for each in (median(totals), max(totals), median(servers)))
    return " | ".join([str(charts[-1]), *times])


def main() -> None:
    command = [sys.executable, "-m", "isocost", "lab", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lab:
        try:
            assert lab.stdout is not None
            address = next(word for word in lab.stdout.readline().split() if "://" in word)
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(
                    executable_path=shutil.which("chromium"), args=QUIET
                )
                page = browser.new_page(viewport={"width": 1366, "height": 860})
                print("| question | charts | median | slowest | median on the server |")
                print("|---|---|---|---|---|")
                for name, (query, slider) in CASES.items():
                    print(f"| {name} | {measure(page, f'{address}?{query}', slider)} |")
        finally:
            lab.terminate()


if __name__ == "__main__":
    main()
