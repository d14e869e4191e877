"""The lab's addresses, kept from other sites that are open in the same browser."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import isocost
from isocost.errors import Diagnostic, IsocostError, worded_for
from isocost.lab.questions import MOST_UPLOAD_BYTES, Kind, UploadStore, answer
from isocost.laws.published import DEFAULT_LAW, PUBLISHED
from isocost.messages import control_label, unknown_name
from isocost.messages import lab as messages
from isocost.reports.report import page_script, page_style, templates

# Any port, since an SSH tunnel may end on another. A name that only resolves to us is refused.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    # Vega compiles its expressions, which takes eval.
    "Content-Security-Policy": "default-src 'none'; script-src 'self' 'unsafe-eval'; "
    "style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_UPLOADS: dict[str, Kind] = {"runs": "runs", "curves": "curves", "speeds": "speeds"}


def _refusal(headers: Headers, path: str) -> Diagnostic | None:
    host = headers.get("host", "")
    if not _OWN_HOST.fullmatch(host):
        return messages.lab_foreign_host()
    # A link from elsewhere may open the page, which holds no data, and nothing more.
    from_elsewhere = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if headers.get("origin", f"http://{host}") != f"http://{host}" or (
        from_elsewhere and path != "/"
    ):
        return messages.lab_foreign_origin()
    return None


def _guarded(app: ASGIApp) -> ASGIApp:
    """Refuse other sites, add the security headers, and word diagnostics for the page."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = scope["type"] == "http" and _refusal(Headers(scope=scope), scope["path"])
        respond = PlainTextResponse(refusal, status_code=403) if refusal else app
        with worded_for("lab"):
            await respond(scope, receive, send_with_headers)

    return call


def _web(name: str) -> str:
    return (files("isocost.lab") / "web" / name).read_text(encoding="utf-8")


def _page(request: Request) -> Response:
    page = templates().from_string(_web("lab.html"))
    return HTMLResponse(
        page.render(
            uploads=request.state.uploads,
            labels=control_label,
            published=PUBLISHED,
            default_law=DEFAULT_LAW,
            gpus=[gpu.name for gpu in isocost.gpus().gpus],
        )
    )


def _script(_: Request) -> Response:
    return Response(f"{page_script()}\n{_web('lab.js')}", media_type="text/javascript")


def _style(_: Request) -> Response:
    return Response(page_style() + _web("lab.css"), media_type="text/css")


def _answer(request: Request) -> Response:
    uploads: UploadStore = request.state.uploads
    report = answer(request.query_params, uploads).report()
    shown = {
        "html": report.body_html(),
        "headline": report.summary.headline,
        "command": report.command,
    }
    return JSONResponse({name: uploads.without_folders(text) for name, text in shown.items()})


def _attachment(request: Request, text: str, suffix: str, media_type: str) -> Response:
    name = f"{request.query_params.get('view', 'plan')}.{suffix}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(request.state.uploads.without_folders(text), 200, headers, media_type)


def _report_file(request: Request) -> Response:
    report = answer(request.query_params, request.state.uploads).report()
    return _attachment(request, report.to_html(), "html", "text/html")


def _json_file(request: Request) -> Response:
    result = answer(request.query_params, request.state.uploads).result
    text = json.dumps(result.to_dict(), allow_nan=False, indent=1)
    return _attachment(request, text, "json", "application/json")


async def _upload(request: Request) -> Response:
    kind, content = request.path_params["kind"], bytearray()
    if kind not in _UPLOADS:
        raise unknown_name("kind of upload", kind, _UPLOADS)
    async for chunk in request.stream():
        content += chunk
        if len(content) > MOST_UPLOAD_BYTES:
            raise messages.lab_upload_too_large(MOST_UPLOAD_BYTES)
    name = request.query_params.get("name", "")
    item = await run_in_threadpool(request.state.uploads.add, _UPLOADS[kind], name, bytes(content))
    return JSONResponse({"key": item.key, "kind": item.kind, "label": item.label})


def _refuse(request: Request, error: Exception) -> Response:
    message = request.state.uploads.without_folders(str(error))
    status = 413 if isinstance(error, messages.UploadTooLargeError) else 400
    return JSONResponse({"error": message}, status)


@asynccontextmanager
async def _lifespan(_: Starlette) -> AsyncIterator[dict[str, UploadStore]]:
    with TemporaryDirectory(prefix="isocost-lab-") as folder:
        yield {"uploads": UploadStore(Path(folder).resolve())}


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
        middleware=[Middleware(_guarded)],
        exception_handlers={IsocostError: _refuse, ClientDisconnect: _refuse},
        lifespan=_lifespan,
    )
