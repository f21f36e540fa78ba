"""Finds the HTML tags in a text that make a browser load a URL without a click."""

import re
from collections.abc import Iterable, Iterator
from html.parser import HTMLParser
from typing import Any, NamedTuple

import tinycss2
from markdown_it.common.utils import unescapeAll

from promptweir.core.errors import InputTooLargeError
from promptweir.screen.normalize.normalized_text import Span

MAX_TAG_OVERLAP = 64
"""The limit on the total length of all tags, as a multiple of the text's length. Only unclosed tags overlap."""
_MIN_BUDGET_CHARS = 200_000
_UNKNOWN_SUFFIX = "\ufffd"
"""Appended to a URL that may continue, so that only its host can allow it."""
_NESTED_DOCUMENT_URL = f"data:text/html,{_UNKNOWN_SUFFIX}"
"""Stands for a `srcdoc` and is never allowed. Parsing nested documents could take exponential time."""

_TAG_START = re.compile(r"<[a-zA-Z]")
# The extent of a start tag, by the states of the WHATWG tokenizer. The group `end` is empty if the text ends first.
_TAG = re.compile(
    r"""<(?P<name>[^ \t\n\f/>]++)
    (?:[ \t\n\f/]++|[^>][^ \t\n\f/>=]*+(?:[ \t\n\f]*+=[ \t\n\f]*+(?:"[^"]*+"?|'[^']*+'?|[^ \t\n\f>]*+))?+)*+
    (?P<end>>?)""",
    re.VERBOSE,
)
# html.parser treats these as separators and a browser does not.
_NON_STANDARD_SEPARATOR = re.compile(r"[^\S \t\n\f]|(?<==)(?==)")
_END_TAGS = {name: re.compile(rf"</{name}\s*>", re.IGNORECASE | re.ASCII) for name in ("style", "script")}
_REFRESH_PREFIX = re.compile(r"[\d.\s]*[;,]?\s*(url\s*=\s*)?['\"]?", re.IGNORECASE)
_SCRIPT_URL = re.compile(r"""["'`]((?:https?:|wss?:)?//[^\s"'`]*)""", re.IGNORECASE)

_URL_ATTRIBUTES = frozenset({"src", "poster", "background", "data"})
_HREF_ELEMENTS = frozenset({"base", "feimage", "image", "link", "script", "use"})
_LOADING_ELEMENTS = _HREF_ELEMENTS | {
    *("animate", "audio", "embed", "frame", "iframe", "img", "input", "meta", "object", "set", "source", "style"),
    *("track", "video"),
}


class HtmlResource(NamedTuple):
    span: Span
    """The start tag, or the whole element for `style` and `script`."""
    urls: list[str]
    is_closed: bool
    is_loading_element: bool


def find_html_resources(text: str, start: int = 0) -> Iterator[HtmlResource]:
    """Yield each tag from `start` that has a URL or is unclosed.

    A tag inside a comment or another tag is included, because Markdown can escape the enclosing markup.
    """
    remaining_chars = _MIN_BUDGET_CHARS + MAX_TAG_OVERLAP * (len(text) - start)
    for tag_start in _TAG_START.finditer(text, start):
        tag = _TAG.match(text, tag_start.start())
        assert tag
        name, end, is_closed = tag["name"].lower(), tag.end(), bool(tag["end"])
        urls: list[str] = []
        if "=" in tag[0]:
            urls += _extract_tag_urls(tag[0] if is_closed else f"{tag[0]}{_UNKNOWN_SUFFIX}\"'>")
        if name in _END_TAGS:
            end_tag = _END_TAGS[name].search(text, end)
            content = text[end : end_tag.start() if end_tag else None]
            end, is_closed = end_tag.end() if end_tag else len(text), bool(end_tag)
            extract_urls = _extract_css_urls if name == "style" else _extract_script_urls
            urls += [url for variant in {content, unescapeAll(content)} for url in extract_urls(variant)]
        if (remaining_chars := remaining_chars - (end - tag.start())) < 0:
            raise InputTooLargeError("The reply has too many unclosed HTML tags to check.")
        if urls or not is_closed:
            yield HtmlResource((tag.start(), end), urls, is_closed, name in _LOADING_ELEMENTS)


class _StartTagParser(HTMLParser):
    name = ""
    attributes: Iterable[tuple[str, str | None]] = ()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if not self.name:
            self.name, self.attributes = tag, attrs


def _extract_tag_urls(tag: str) -> Iterator[str]:
    parser = _StartTagParser()
    parser.feed(_NON_STANDARD_SEPARATOR.sub("\ufffd", tag))
    is_refresh = parser.name == "meta" and "http-equiv" in dict(parser.attributes)
    for name, value in parser.attributes:
        if not value or (parser.name == "img" and name == "src" and value.startswith("data:")):
            continue
        if name in _URL_ATTRIBUTES or (name.endswith("href") and parser.name in _HREF_ELEMENTS):
            yield value
        elif name.endswith("srcset"):
            for candidate in value.split():  # a comma can separate candidates or be part of a URL
                yield from (candidate.rstrip(","), *candidate.split(",")[1:])
        elif parser.name in ("set", "animate") and name in ("from", "to", "values"):
            yield from value.split(";")
        elif name == "srcdoc":
            yield _NESTED_DOCUMENT_URL
        elif name == "content" and is_refresh:
            yield _REFRESH_PREFIX.sub("", value, count=1)
        elif name.startswith("on"):
            yield from _extract_script_urls(value)
        elif name not in ("alt", "href", "title") and "(" in value:  # `style`, and SVG attributes such as `mask`
            yield from _extract_css_urls(value)


def _extract_css_urls(css: str) -> Iterator[str]:
    """Strings are included, because `url()`, `@import` and `image-set()` load them."""
    nodes: list[Any] = tinycss2.parse_component_value_list(css)
    while nodes:
        node = nodes.pop()
        if node.type == "url" or (node.type == "string" and not set(node.value).isdisjoint("/\\:")):
            yield node.value
        nodes += getattr(node, "arguments", None) or getattr(node, "content", None) or ()


def _extract_script_urls(script: str) -> Iterator[str]:
    return (url + _UNKNOWN_SUFFIX for url in _SCRIPT_URL.findall(script))
