"""The web page at /ui: static files that call the public API. The CSP forbids loading anything from another origin."""

from importlib.resources import files

from starlette.responses import Response
from starlette.routing import Route

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def build_routes() -> list[Route]:
    """Return one route per static file, so that no request path ever reaches the file system."""

    def build_route(name: str, content: bytes, media_type: str) -> Route:
        async def serve_file(_: object) -> Response:
            return Response(content, headers=_HEADERS, media_type=media_type)

        return Route("/ui" if name == "index.html" else f"/ui/{name}", serve_file)

    typed_files = [(file, _MEDIA_TYPES.get(file.name.rpartition(".")[2])) for file in files(__name__).iterdir()]
    return [build_route(file.name, file.read_bytes(), media_type) for file, media_type in typed_files if media_type]
