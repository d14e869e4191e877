"""The scripts, styles and templates of pages."""

from contextlib import suppress
from functools import cache
from importlib.resources import files

import jinja2
import platformdirs
import vl_convert

from isocost.errors import InputError
from isocost.files import write_atomically

_CREDIT = "/* Vega: © University of Washington Interactive Data Lab, BSD 3-Clause licence */\n"
_EXPORTS = "window.vegaEmbed = vegaEmbed;"


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("isocost.reports", "web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


@cache
def page_style() -> str:
    return _read("page.css")


@cache
def page_script() -> str:
    """Vega, and the code that draws and saves a page's charts."""
    return "\n".join([_CREDIT + _vega(), _read("saving.js"), _read("charts.js")])


def _read(name: str) -> str:
    return (files("isocost.reports") / "web" / name).read_text(encoding="utf-8")


def _vega() -> str:
    """Bundling takes longer than all the rest of a report, so the bundle is kept."""
    kept = platformdirs.user_cache_path("isocost") / f"embed-{vl_convert.get_vega_version()}.js"
    with suppress(OSError):
        return kept.read_text(encoding="utf-8")
    # The bundle's own names are global unless it is wrapped.
    bundle = f"(() => {{{vl_convert.javascript_bundle(_EXPORTS)}\n}})();"
    with suppress(InputError, OSError):
        write_atomically(kept, bundle)
    return bundle
