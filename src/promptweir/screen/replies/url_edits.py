"""Computes the edits that remove automatically loaded URLs from a Markdown text."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from promptweir.screen.normalize.normalized_text import Span
from promptweir.screen.replies.allowed_urls import AllowedUrls
from promptweir.screen.replies.html_resources import HtmlResource, find_html_resources
from promptweir.screen.replies.markdown import MarkdownDialect, MarkdownStructure

URL_PLACEHOLDER = "(external content removed)"
"""Has no brackets or quotes, so it forms no image with adjacent text and is valid in a JSON string."""

_IMAGE_START = re.compile(r"(?<!\\)!\[")
_LENIENT_IMAGE = re.compile(r"!\[[^\[\]]*+\] ?\(([^()]*+)\)")
"""Renderers that predate CommonMark accept spaces in an image's URL."""
_BLOCK_QUOTE_PREFIX = re.compile(r"(?m)^[ \t]*+>[ \t>]*")
_QUOTED_VALUE_START = re.compile(r"""=\s*["']""")


class TextEdit(NamedTuple):
    start: int
    end: int
    replacement: str = URL_PLACEHOLDER


class UrlEditFinder:
    """Finds the edits to `source[start:]`. A URL is removed if a renderer of any dialect would load it."""

    def __init__(self, source: str, start: int, allowed_urls: AllowedUrls) -> None:
        self._source, self._start, self._allowed_urls = source, start, allowed_urls
        self.needs_more_text = False
        """Set by `find_edits` if later text can complete a tag or define an image's reference."""

    def find_edits(self, structures: Mapping[MarkdownDialect, MarkdownStructure]) -> list[TextEdit]:
        """Return disjoint edits in ascending order."""
        # A renderer removes the `>` of a block quote before a browser can read it as the end of a tag.
        unquoted_source = _BLOCK_QUOTE_PREFIX.sub(lambda prefix: " " * len(prefix[0]), self._source)
        resources = [
            item for text in {self._source, unquoted_source} for item in find_html_resources(text, self._start)
        ]
        edits: list[TextEdit] = []
        for dialect, structure in structures.items():
            edits += self._find_image_edits(structure)
            if dialect.has_html:
                edits += self._find_html_edits(structure, resources)
        return _merge_edits(
            edit._replace(start=max(edit.start, self._start)) for edit in edits if edit.end > self._start
        )

    def _find_image_edits(self, structure: MarkdownStructure) -> Iterator[TextEdit]:
        removed_labels = set()
        for image in structure.images:
            if not (image.url.startswith("data:") or self._allowed_urls.contains_url(image.url)):
                removed_labels.add(image.label)
                yield TextEdit(*image.span)
        yield from (TextEdit(*item.span, "") for item in structure.definitions if item.label in removed_labels)
        parsed_spans = sorted([*structure.code_spans, *(image.span for image in structure.images)])
        for image_start in _IMAGE_START.finditer(self._source, max(0, self._start - 1)):
            if _find_enclosing_span(parsed_spans, image_start.start()):
                continue
            lenient_image = _LENIENT_IMAGE.match(self._source, image_start.start())
            if lenient_image and not self._is_lenient_url_allowed(lenient_image[1]):
                yield TextEdit(*lenient_image.span())
            elif not _find_enclosing_span(structure.html_blocks, image_start.start()):
                self.needs_more_text = True

    def _is_lenient_url_allowed(self, destination: str) -> bool:
        url = destination.strip("<>").partition(' "')[0]
        return url.startswith("data:") or self._allowed_urls.contains_url(url)

    def _find_html_edits(self, structure: MarkdownStructure, resources: Iterable[HtmlResource]) -> Iterator[TextEdit]:
        for (start, end), urls, is_closed, is_loading_element in resources:
            if _find_enclosing_span(structure.code_spans, start):
                continue
            block = _find_enclosing_span(structure.html_blocks, start)
            self.needs_more_text |= not is_closed and bool(is_loading_element or block or urls)
            # Rendered Markdown would supply the rest of a quoted value that is open at the end of an HTML block.
            is_dangling = block and end > block[1] and _QUOTED_VALUE_START.search(self._source, start, block[1])
            if is_dangling or not all(map(self._allowed_urls.contains_url, urls)):
                line_end = self._source.find("\n", start)
                yield TextEdit(start, line_end if line_end >= 0 and (is_dangling or not is_closed) else end)


def apply_edits(text: str, edits: Iterable[TextEdit], text_offset: int = 0) -> str:
    """`text` starts at `text_offset` of the edited text. An edit that starts before it inserts no replacement."""
    pieces, index = [], 0
    for start, end, replacement in edits:
        if start >= text_offset:
            pieces += [text[index : start - text_offset], replacement]
        index = end - text_offset
    return "".join([*pieces, text[index:]])


def _find_enclosing_span(spans: Sequence[Span], offset: int) -> Span | None:
    index = bisect_right(spans, offset, key=lambda span: span[0]) - 1
    return spans[index] if index >= 0 and offset < spans[index][1] else None


def _merge_edits(edits: Iterable[TextEdit]) -> list[TextEdit]:
    merged: list[TextEdit] = []
    for edit in sorted(edits):
        if merged and edit.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(edit.end, merged[-1].end))
        else:
            merged.append(edit)
    return merged
