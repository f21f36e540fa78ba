"""Parses Markdown with markdown-it, and adds the source offsets that its inline tokens lack."""

import re
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from promptweir.core.errors import InputTooLargeError
from promptweir.screen.normalize.normalized_text import Span

MAX_MARKDOWN_NESTING = 64
_ANCHOR_CHARACTER = re.compile(r"[!`\])]")
"""The first and last characters of images and code spans. Block parsing removes them only from list markers."""

InlineRule = Callable[[StateInline, bool], bool]


class MarkdownDialect(NamedTuple):
    """The renderer options that change which text is code."""

    has_html: bool
    has_tables: bool


DIALECTS = tuple(MarkdownDialect(has_html, has_tables) for has_html in (True, False) for has_tables in (True, False))


class MarkdownUrl(NamedTuple):
    span: Span
    url: str
    label: str | None
    """The normalized label of a reference image or of a definition."""


@dataclass(slots=True)
class MarkdownStructure:
    """Each list is in source order."""

    images: list[MarkdownUrl] = field(default_factory=list)
    definitions: list[MarkdownUrl] = field(default_factory=list)
    code_spans: list[Span] = field(default_factory=list)
    """Inline code, indented code, and fenced code without its opening line."""
    html_blocks: list[Span] = field(default_factory=list)
    restart_offsets: set[int] = field(default_factory=lambda: {0})
    """The starts of top-level blocks and list items, where parsing does not depend on the preceding text."""
    ends_in_top_level_fence: bool = False


def parse_markdown(source: str, dialect: MarkdownDialect, references: dict[str, Any]) -> MarkdownStructure:
    """`source` has no CR or NUL. `references` has the definitions before it, as `{label: {"href", "title"}}`."""
    parser, structure = _create_parser(dialect), MarkdownStructure()
    environment, tokens = {"references": ChainMap({}, references)}, list[Token]()
    parser.block.parse(source, parser, environment, tokens)
    line_starts = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
    cursor = 0
    for token in tokens:
        _validate_nesting(token.level)
        if token.map is None:
            continue
        start, end = line_starts[token.map[0]], min(line_starts[token.map[1]], len(source))
        if token.level == 0 or (token.level == 1 and token.type == "list_item_open"):
            structure.restart_offsets.add(start)
        match token.type:
            case "fence":
                structure.code_spans.append((line_starts[token.map[0] + 1], end))
            case "code_block":
                structure.code_spans.append((start, end))
            case "html_block":
                structure.html_blocks.append((start, end))
            case "definition":
                span = source.index("[", start), end - source.endswith("\n", 0, end)
                structure.definitions.append(MarkdownUrl(span, token.meta["url"], token.meta["id"]))
            case "inline":
                source_offsets, cursor = {}, max(cursor, start)  # the cells of a table row share one line
                for anchor in _ANCHOR_CHARACTER.finditer(token.content):
                    cursor = source.index(anchor[0], cursor) + 1
                    source_offsets[anchor.start()] = cursor - 1
                if "`" in token.content or "![" in token.content:
                    _add_inline_spans(
                        structure, parser.inline.parse(token.content, parser, environment, []), source_offsets
                    )
    if tokens and tokens[-1].type == "fence" and (line_range := tokens[-1].map):
        is_unclosed = tokens[-1].content.count("\n") == line_range[1] - line_range[0] - 1
        structure.ends_in_top_level_fence = is_unclosed
    return structure


def _add_inline_spans(structure: MarkdownStructure, tokens: list[Token], source_offsets: dict[int, int]) -> None:
    for token in tokens:
        if token.type in ("image", "code_inline"):
            start, end = token.meta["span"]
            span = source_offsets[start], source_offsets[end - 1] + 1
            if token.type == "image":
                structure.images.append(MarkdownUrl(span, str(token.attrs["src"]), token.meta.get("label")))
            else:
                structure.code_spans.append(span)


class _VerbatimLinkParser(MarkdownIt):
    """Reports every URL as written, whatever its scheme."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url


@cache
def _create_parser(dialect: MarkdownDialect) -> MarkdownIt:
    options = {"html": dialect.has_html, "inline_definitions": True, "store_labels": True}
    # markdown-it skips text past its own limit silently, so that limit is above the one that raises.
    parser = _VerbatimLinkParser("commonmark", options | {"maxNesting": MAX_MARKDOWN_NESTING + 4})
    parser.inline.ruler.at("image", _record_span(rules_inline.image))
    parser.inline.ruler.at("backticks", _record_span(rules_inline.backtick))
    if dialect.has_tables:
        parser.enable("table")
    parser.parse("a\n*b*")  # compiles the rule lists, which is not thread-safe
    return parser


def _record_span(rule: InlineRule) -> InlineRule:
    def apply_rule(state: StateInline, silent: bool) -> bool:
        _validate_nesting(state.level)
        start, token_count = state.pos, len(state.tokens)
        is_match = rule(state, silent)
        if len(state.tokens) > token_count:
            state.tokens[-1].meta["span"] = start, state.pos
        return is_match

    return apply_rule


def _validate_nesting(level: int) -> None:
    if level > MAX_MARKDOWN_NESTING:
        raise InputTooLargeError(f"The reply has Markdown that is nested more than {MAX_MARKDOWN_NESTING} levels deep.")
