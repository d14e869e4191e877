"""The lab's addresses, kept from other sites that are open in the same browser."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from isocost.errors import Diagnostic, IsocostError, worded_for
from isocost.lab.answers import answered, lab_templates
from isocost.lab.downloads import DOWNLOADS
from isocost.lab.questions import Question
from isocost.lab.uploads import MOST_UPLOAD_BYTES, TABLES, UploadStore
from isocost.lab.views import page_config, views
from isocost.messages import lab as messages
from isocost.reports.report import page_script, page_style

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


def _page(_: Request) -> Response:
    page = lab_templates().get_template("page.html")
    return HTMLResponse(page.render(views=views(), downloads=DOWNLOADS, config=page_config()))


def _charts_script(_: Request) -> Response:
    return Response(page_script(), media_type="text/javascript")


def _report_style(_: Request) -> Response:
    return Response(page_style(), media_type="text/css")


def _question(request: Request) -> Question:
    return Question.read(request.url.query, request.state.uploads)


def _reply(request: Request, reply: dict[str, Any], status: int) -> Response:
    hide = request.state.uploads.without_folders
    shown = {name: hide(it) if isinstance(it, str) else it for name, it in reply.items()}
    return JSONResponse(shown, status)


def _answer(request: Request) -> Response:
    reply = answered(_question(request))
    return _reply(request, reply, 400 if "error" in reply else 200)


def _download(request: Request) -> Response:
    download, question = DOWNLOADS[request.url.path], _question(request)
    if download.view not in (None, question.view.name):
        raise HTTPException(404)
    content = download.make(question)
    if isinstance(content, str):
        content = question.uploads.without_folders(content)
    name = download.file_name.format(view=question.view.name)
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, 200, headers, download.media_type)


def _list_uploads(request: Request) -> Response:
    return JSONResponse([upload.to_dict() for upload in request.state.uploads.all()])


async def _add_upload(request: Request) -> Response:
    content = bytearray()
    name, kind = (request.query_params.get(it, "") for it in ("name", "kind"))
    async for chunk in request.stream():
        content += chunk
        if len(content) > MOST_UPLOAD_BYTES:
            raise messages.lab_upload_too_large(MOST_UPLOAD_BYTES)
    table_kind = kind if kind in TABLES else None
    upload = await run_in_threadpool(request.state.uploads.add, name, bytes(content), table_kind)
    return JSONResponse(upload.to_dict())


def _remove_upload(request: Request) -> Response:
    request.state.uploads.remove(request.path_params["key"])
    return JSONResponse({})


def _refuse(request: Request, error: Exception) -> Response:
    status = 413 if isinstance(error, messages.UploadTooLargeError) else 400
    return _reply(request, {"error": str(error)}, status)


@asynccontextmanager
async def _lifespan(_: Starlette) -> AsyncIterator[dict[str, UploadStore]]:
    with TemporaryDirectory(prefix="isocost-lab-") as folder:
        yield {"uploads": UploadStore(Path(folder).resolve())}


def make_app() -> Starlette:
    return Starlette(
        routes=[
            Route("/", _page),
            Route("/charts.js", _charts_script),
            Route("/report.css", _report_style),
            Mount("/static", StaticFiles(packages=[("isocost.lab", "static")])),
            Route("/answer", _answer),
            *(Route(path, _download) for path in DOWNLOADS),
            Route("/uploads", _list_uploads),
            Route("/uploads", _add_upload, methods=["POST"]),
            Route("/uploads/{key}", _remove_upload, methods=["DELETE"]),
        ],
        middleware=[Middleware(_guarded)],
        exception_handlers={IsocostError: _refuse, ClientDisconnect: _refuse},
        lifespan=_lifespan,
    )
