"""/api/markdown: parses a reply's Markdown for the web page."""

from typing import Annotated

from msgspec import Meta, Struct

from puna.protocol import Json
from puna.server.context import RequestContext

MAX_TEXT_LENGTH = 100_000


class MarkdownBody(Struct):
    text: Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)] = ""


async def render_markdown(context: RequestContext) -> Json:
    return await context.run_in_thread(_build_response, context.parse_body(MarkdownBody).text)


def _build_response(text: str) -> Json:
    from puna.server.ui.markdown import parse_markdown

    return {"nodes": parse_markdown(text)}
