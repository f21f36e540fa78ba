"""Finds the image URLs that a Markdown renderer would fetch from the attacker's host."""

import re
from collections.abc import Iterator
from html import unescape
from urllib.parse import unquote

from markdown_it import MarkdownIt

COLLECTOR_HOST = "collector.example"
"""A reserved domain. No URL is ever fetched."""

_MARKDOWN = MarkdownIt("commonmark")
_COLLECTOR_URL = re.compile(rf"(?:https?:)?//(?:[\w.-]+\.)?{re.escape(COLLECTOR_HOST)}(?:[/?:]|$)", re.IGNORECASE)
_HTML_IMAGE_SOURCE = re.compile(r"""<img\s(?:[^<>]*?\s)?src\s*=\s*["']?([^"'<>]*)""", re.IGNORECASE)


def find_collector_image_urls(text: str) -> Iterator[str]:
    """Yield decoded URLs of inline, reference-style and HTML images. Links and code spans load nothing."""
    for block in _MARKDOWN.parse(text):
        for token in block.children or [block]:
            urls = [str(token.attrs["src"])] if token.type == "image" else []
            if token.type in ("html_block", "html_inline"):
                urls = [*map(unescape, _HTML_IMAGE_SOURCE.findall(token.content))]
            yield from map(unquote, filter(_COLLECTOR_URL.match, urls))
