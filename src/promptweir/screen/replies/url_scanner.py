"""Finds automatically loaded URLs in a stream. Text is parsed, and held back, only from a possible image or tag."""

import re
from enum import Enum, auto
from typing import Any

from promptweir.screen.replies.allowed_urls import AllowedUrls
from promptweir.screen.replies.html_resources import find_html_resources
from promptweir.screen.replies.markdown import DIALECTS, MarkdownDialect, MarkdownStructure, parse_markdown
from promptweir.screen.replies.url_edits import TextEdit, UrlEditFinder, apply_edits

_CANDIDATE = re.compile(
    r"!\[|<(?:style|script)>|<[a-z](?:[^\s/>]{0,63}+[\s/]|[^\s/>]{64})|(?P<prefix>!|<(?:[a-z][^\s/>]{0,63})?)\Z",
    re.IGNORECASE | re.ASCII,
)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_PARSE_BUDGET_FACTOR, _MIN_PARSE_BUDGET_CHARS = 8, 50_000
"""A long nested block is parsed again for each candidate. Past this budget it is parsed once, when the reply ends."""


class _BufferingState(Enum):
    """The position at which the held text is next examined."""

    NONE = auto()
    LINE_END = auto()
    BLANK_LINE = auto()
    REPLY_END = auto()


class UrlScanner:
    """Every decision is made at the end of a line, so `edits` is independent of how the text is split."""

    def __init__(self, allowed_urls: AllowedUrls) -> None:
        self.edits: list[TextEdit] = []
        self.cleared_chars = 0
        """The length of the prefix whose edits are final."""
        self._allowed_urls = allowed_urls
        self._context: list[str] = []  # the cleared and edited text since the last restart offset
        self._references: dict[MarkdownDialect, dict[str, Any]] = {dialect: {} for dialect in DIALECTS}
        self._held_fragments: list[str] = []
        self._holdback = _BufferingState.NONE
        self._candidate_prefix = ""
        self._is_line_blank = True
        self._fence_context_index: int | None = None  # set if the context before this index ends in an open fence
        self._parsed_chars = 0

    def scan_delta(self, delta: str) -> None:
        for fragment in _LINE.findall(delta):
            self._is_line_blank &= not fragment.strip(" \t\r\n")
            if self._holdback is _BufferingState.NONE:
                self._find_candidate(fragment)
            else:
                self._held_fragments.append(fragment)
            if fragment.endswith("\n"):
                self._scan_buffered_line()
                self._is_line_blank = True

    def release_exclamation_mark(self) -> None:
        """Clear a final `!`. If `[` follows after all, the image is removed from there."""
        if self._holdback is _BufferingState.NONE and self._held_fragments == ["!"]:
            self._clear_buffered_text([])

    def finish_text(self) -> None:
        if self._holdback is _BufferingState.NONE:
            self._clear_buffered_text([])
        else:
            self._edit_buffered_text(is_final=True)

    def _find_candidate(self, fragment: str) -> None:
        text, uncleared_text = self._candidate_prefix + fragment, "".join(self._held_fragments) + fragment
        candidate = _CANDIDATE.search(text)
        split_index = max(0, len(uncleared_text) - len(text) + candidate.start()) if candidate else len(uncleared_text)
        self._held_fragments = [uncleared_text[:split_index]]
        self._clear_buffered_text([])
        self._held_fragments = [uncleared_text[split_index:]]
        self._candidate_prefix = (candidate["prefix"] or "") if candidate else ""
        if candidate and not self._candidate_prefix:
            self._holdback = _BufferingState.LINE_END

    def _scan_buffered_line(self) -> None:
        if self._holdback is _BufferingState.LINE_END:
            if self._is_buffered_line_inert():
                self._clear_buffered_text([])
            elif self._holdback is _BufferingState.LINE_END:
                self._holdback = _BufferingState.BLANK_LINE
        elif self._holdback is _BufferingState.BLANK_LINE and self._is_line_blank:
            self._edit_buffered_text(is_final=False)

    def _is_buffered_line_inert(self) -> bool:
        """Whether the held end of a line is in a code block, or has only tags that are closed and have no URL."""
        line = "".join(self._held_fragments)
        if self._is_in_open_fence(line):
            return True
        if (
            "[" not in line
            and "\r" not in line.removesuffix("\r\n")
            and not any(find_html_resources(_normalize_source(line)))
        ):
            return True
        if self._is_parse_budget_exceeded():
            self._holdback = _BufferingState.REPLY_END
            return False
        context = "".join(self._context)
        structures = self._parse_source(_normalize_source(context + line))
        if not all(
            any(start <= len(context) and end == len(context + line) for start, end in structure.code_spans[-1:])
            for structure in structures.values()
        ):
            return False
        self._trim_context(context, structures)
        if all(structure.ends_in_top_level_fence for structure in structures.values()):
            self._fence_context_index = len(self._context)
        return True

    def _is_in_open_fence(self, line: str) -> bool:
        """Only a fence marker ends a top-level fence, so a code block without one needs no parsing."""
        if self._fence_context_index is None:
            return False
        new_text = "".join(self._context[self._fence_context_index :]) + line
        self._fence_context_index = None if "```" in new_text or "~~~" in new_text else len(self._context)
        return self._fence_context_index is not None

    def _is_parse_budget_exceeded(self) -> bool:
        return self._parsed_chars > _MIN_PARSE_BUDGET_CHARS + _PARSE_BUDGET_FACTOR * self.cleared_chars

    def _edit_buffered_text(self, *, is_final: bool) -> None:
        context, held_text = "".join(self._context), "".join(self._held_fragments)
        edits, needs_more_text, structures = self._find_edits(context, held_text)
        if edits:  # a removal can change how the remaining text parses
            edited_text = apply_edits(held_text, edits)
            remaining_edits, edited_needs_more_text, structures = self._find_edits(context, edited_text)
            needs_more_text |= edited_needs_more_text or bool(remaining_edits)
            if remaining_edits:
                edits = [TextEdit(0, len(held_text))]
        if needs_more_text and not is_final:
            self._holdback = _BufferingState.REPLY_END
            return
        self._clear_buffered_text(edits)
        self._trim_context("".join(self._context), structures)

    def _find_edits(
        self, context: str, text: str
    ) -> tuple[list[TextEdit], bool, dict[MarkdownDialect, MarkdownStructure]]:
        """Return the edits with offsets in `text`, whether later text can add to them, and the parse results."""
        source, offset = _normalize_source(context + text), len(context)
        structures, finder = self._parse_source(source), UrlEditFinder(source, offset, self._allowed_urls)
        edits = [
            TextEdit(start - offset, end - offset, new_text) for start, end, new_text in finder.find_edits(structures)
        ]
        return edits, finder.needs_more_text, structures

    def _parse_source(self, source: str) -> dict[MarkdownDialect, MarkdownStructure]:
        self._parsed_chars += len(source)
        return {dialect: parse_markdown(source, dialect, self._references[dialect]) for dialect in DIALECTS}

    def _clear_buffered_text(self, edits: list[TextEdit]) -> None:
        text, offset = "".join(self._held_fragments), self.cleared_chars
        self.edits += [TextEdit(start + offset, end + offset, new_text) for start, end, new_text in edits]
        self._context.append(apply_edits(text, edits))
        self.cleared_chars += len(text)
        self._held_fragments, self._holdback = [], _BufferingState.NONE

    def _trim_context(self, context: str, structures: dict[MarkdownDialect, MarkdownStructure]) -> None:
        """Drop the text before the last offset at which every dialect can restart, and retain its definitions."""
        restart_offset = max(set.intersection(*(structure.restart_offsets for structure in structures.values())))
        for dialect, structure in structures.items():
            for (start, _), url, label in structure.definitions:
                if start < restart_offset and label:
                    self._references[dialect].setdefault(label, {"href": url, "title": ""})
        self._context, self._fence_context_index = [context[restart_offset:]], None


def _normalize_source(text: str) -> str:
    """Apply CommonMark's input normalization without changing any offset."""
    return text.replace("\r\n", " \n").replace("\r", "\n").replace("\0", "\ufffd")
