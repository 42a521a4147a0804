"""A WSGI application that renders Markdown, with a new domain for each request.

sfi-package -o safe_markdown -lmarkdown --header mkdio.h
gunicorn --preload --workers 4 app:application
curl --data-binary '# Hello' http://127.0.0.1:8000
"""

import sys
from collections.abc import Callable
from typing import Any

import safe_markdown

import sfi

LONGEST_TEXT = 1 << 20


def render(text: bytes) -> bytes:
    # Closing the domain frees all that the library allocated, and all that it saw.
    with safe_markdown.load(timeout=2, memory_limit=64 << 20) as markdown:
        document = markdown.mkd_string(text, len(text), 0)
        markdown.mkd_compile(document, markdown.MKD_NOHTML | markdown.MKD_SAFELINK)
        html: list[Any] = [None]
        size = markdown.mkd_document(document, html)
        if size < 0 or (size and not html[0]):
            raise ValueError("the library gave no document")
        return bytes(html[0].read(size)) if size else b""


def respond(text: bytes) -> tuple[str, bytes]:
    if len(text) > LONGEST_TEXT:
        return "413 Content Too Large", b""
    try:
        return "200 OK", render(text)
    except (sfi.Error, ValueError) as error:
        print(error, file=sys.stderr)
        return "500 Internal Server Error", b""


def application(request: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    status, body = respond(request["wsgi.input"].read(LONGEST_TEXT + 1))
    start_response(status, [("Content-Type", "text/html; charset=utf-8")])
    return [body]
