"""The lab's addresses."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from isocost import api
from isocost.errors import InputError, IsocostError, unknown_name
from isocost.lab.guard import guarded
from isocost.lab.questions import answer
from isocost.lab.shelf import MOST_UPLOAD_BYTES, Kind, Shelf
from isocost.laws.published import DEFAULT_LAW, PUBLISHED
from isocost.reports.assets import page_script, page_style, templates
from isocost.units import format_count

_UPLOADS: dict[str, Kind] = {"runs": "runs", "curves": "curves", "speeds": "speeds"}


class _TooLargeError(InputError):
    pass


def _web(name: str) -> str:
    return (files("isocost.lab") / "web" / name).read_text(encoding="utf-8")


def _page(request: Request) -> Response:
    page = templates().from_string(_web("lab.html"))
    return HTMLResponse(
        page.render(
            shelf=request.state.shelf,
            published=PUBLISHED,
            default_law=DEFAULT_LAW,
            gpus=[gpu.name for gpu in api.gpus().gpus],
        )
    )


def _script(_: Request) -> Response:
    return Response(f"{page_script()}\n{_web('lab.js')}", media_type="text/javascript")


def _style(_: Request) -> Response:
    return Response(page_style() + _web("lab.css"), media_type="text/css")


def _answer(request: Request) -> Response:
    shelf: Shelf = request.state.shelf
    report = answer(request.query_params, shelf).report()
    shown = {
        "html": report.body_html(),
        "headline": report.summary.headline,
        "command": report.command,
    }
    return JSONResponse({name: shelf.without_folders(text) for name, text in shown.items()})


def _attachment(request: Request, text: str, suffix: str, media_type: str) -> Response:
    name = f"{request.query_params.get('view', 'plan')}.{suffix}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(request.state.shelf.without_folders(text), 200, headers, media_type)


def _report_file(request: Request) -> Response:
    report = answer(request.query_params, request.state.shelf).report()
    return _attachment(request, report.to_html(), "html", "text/html")


def _json_file(request: Request) -> Response:
    result = answer(request.query_params, request.state.shelf).result
    text = json.dumps(result.to_dict(), allow_nan=False, indent=1)
    return _attachment(request, text, "json", "application/json")


async def _upload(request: Request) -> Response:
    kind, content = request.path_params["kind"], bytearray()
    if kind not in _UPLOADS:
        raise unknown_name("kind of upload", kind, _UPLOADS)
    async for chunk in request.stream():
        content += chunk
        if len(content) > MOST_UPLOAD_BYTES:
            raise _TooLargeError(
                f"The file is past the lab's limit of {format_count(MOST_UPLOAD_BYTES)} bytes. "
                "Run `isocost fit FILE -o law.json`, and add law.json here."
            )
    name = request.query_params.get("name", "")
    item = await run_in_threadpool(request.state.shelf.add, _UPLOADS[kind], name, bytes(content))
    return JSONResponse({"key": item.key, "kind": item.kind, "label": item.label})


def _refuse(request: Request, error: Exception) -> Response:
    message = request.state.shelf.without_folders(str(error))
    return JSONResponse({"error": message}, 413 if isinstance(error, _TooLargeError) else 400)


@asynccontextmanager
async def _shelf_for_life(_: Starlette) -> AsyncIterator[dict[str, Shelf]]:
    with TemporaryDirectory(prefix="isocost-lab-") as folder:
        yield {"shelf": Shelf(Path(folder).resolve())}


def make_app() -> Starlette:
    return Starlette(
        routes=[
            Route("/", _page),
            Route("/lab.js", _script),
            Route("/lab.css", _style),
            Route("/answer", _answer),
            Route("/report.html", _report_file),
            Route("/result.json", _json_file),
            Route("/uploads/{kind}", _upload, methods=["POST"]),
        ],
        middleware=[Middleware(guarded)],
        exception_handlers={IsocostError: _refuse, ClientDisconnect: _refuse},
        lifespan=_shelf_for_life,
    )
