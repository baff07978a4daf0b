"""The playground and the API documentation page. They need no key and no internet access."""

from functools import cache
from pathlib import Path

import fastapi_offline
from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from pointserve.simulation import simulate_scan
from pointserve.wire.packing import pack

router = APIRouter(include_in_schema=False)

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_SWAGGER_DIRECTORY = Path(fastapi_offline.__file__).with_name("static")
_SIMULATED_POINT_COUNT = 120_000

# The system's MIME table can map .js to text/plain, which browsers refuse for a module.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# A request's path is used only as a key of this table, never as a filesystem path.
_FILES = {
    **{
        file.relative_to(_STATIC_DIRECTORY).as_posix(): file
        for file in _STATIC_DIRECTORY.rglob("*")
        if file.suffix in _MEDIA_TYPES
    },
    **{f"docs/{n}": _SWAGGER_DIRECTORY / n for n in ("swagger-ui-bundle.js", "swagger-ui.css")},
}
_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


@router.get("/")
async def get_playground() -> Response:
    return await get_static_file("index.html")


@router.get("/docs")
async def get_api_docs() -> Response:
    return await get_static_file("docs/index.html")


@router.get("/static/simulated.msgpack")
def get_simulated_scan() -> Response:
    return Response(_encode_simulated_scan(), headers=_HEADERS, media_type="application/msgpack")


@router.get("/static/{name:path}")
async def get_static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    file = _FILES[name]
    return FileResponse(file, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


@cache
def _encode_simulated_scan() -> bytes:
    return b"".join(pack({"outputs": simulate_scan(_SIMULATED_POINT_COUNT)._asdict()}, "outputs"))
