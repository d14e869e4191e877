"""Downloads and Back in Firefox, driven by its own Marionette protocol."""

import json
import shutil
import socket
import subprocess
import time

import pytest

_PATIENCE_SECONDS = 120


def until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Firefox:
    """Each message is its length, a colon and JSON."""

    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.call("NewSession")

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def call(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result

    def evaluate(self, expression):
        return self.call("ExecuteScript", script=f"return {expression}", args=[])["value"]

    def click(self, selector):
        (element,) = self.call("FindElement", using="css selector", value=selector)[
            "value"
        ].values()
        self.call("ElementClick", id=element)

    def shown(self):
        """The address, a control and the answer, once that has come."""
        until(lambda: self.evaluate("document.querySelector('#answer').ariaBusy === 'false'"))
        control, answer = "querySelector('#plan-law').value", "querySelector('h1').textContent"
        return self.evaluate(f"[location.search, document.{control}, document.{answer}]")


@pytest.fixture
def firefox(tmp_path):
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    if path is None:
        pytest.skip("put firefox on PATH")
    profile = tmp_path / "profile"
    profile.mkdir()
    preferences = {
        "marionette.port": 0,
        "browser.download.folderList": 2,
        "browser.download.dir": str(tmp_path),
        "browser.download.alwaysOpenPanel": False,
        # It then reaches no host by name.
        "network.dns.disabled": True,
    }
    lines = (f'user_pref("{name}", {json.dumps(it)});\n' for name, it in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    command = [path, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            listed = profile / "MarionetteActivePort"
            port = int(until(lambda: listed.exists() and listed.read_text()))
            with socket.create_connection(("127.0.0.1", port), _PATIENCE_SECONDS) as connection:
                yield Firefox(connection.makefile("rwb"))
        finally:
            process.terminate()


def test_back_and_downloads(firefox, address, cli, tmp_path):
    def saved(selector, name):
        firefox.click(selector)
        file = tmp_path / name
        return until(
            lambda: not list(tmp_path.glob("*.part")) and file.exists() and file.read_bytes()
        )

    firefox.call("Navigate", url=f"{address}/?flops=1e22")
    first = firefox.shown()
    firefox.click("#plan-law option:nth-child(4)")
    assert all(now != before for now, before in zip(firefox.shown(), first, strict=True))
    firefox.call("Back")
    assert firefox.shown() == first
    plan = json.loads(saved("[data-path='/result.json']", "plan.json"))
    assert plan == cli("plan --flops 1e22 --json").json
    assert first[2] in saved("[data-path='/report.html']", "plan.html").decode()
    assert saved("[data-chart=valley] [data-format=svg]", "valley.svg").startswith(b"<svg")
    assert saved("[data-chart=valley] [data-format=png]", "valley.png").startswith(b"\x89PNG")
    assert (
        saved("button[data-name=model]", "model.csv").decode("utf-8-sig").startswith("item,value")
    )
