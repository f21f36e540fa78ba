"""Finds the documents that an application or a client has pasted into the text of a user or system turn."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from promptweir.core.messages import Part

ATTACHMENT_TAGS = (
    "attached_files",
    "attachment",
    "attachments",
    "file",
    "file_content",
    "file_contents",
    "url_content",
)
"""Elements in which coding assistants paste files."""
# Claude Code pastes a file that the user mentions as the result of a tool call, inside a reminder element.
_REMINDER_TAG = "system-reminder"
_REMINDER_RESULT_PREFIX = re.compile(r"\s*Result of calling the \w+ tool:")
_Span = tuple[int, int]


class PastedDocument(Part):
    """The range `span` of another part's text. It is checked as "tool", in addition to the check of that part."""

    __slots__ = ("span",)

    def __init__(self, parent: Part, span: _Span, index: int) -> None:
        text, path = (parent.text or "")[slice(*span)], f"{parent.path}(document {index})"
        super().__init__(text, "tool", parent.message, path, parent.location, "document")
        self.span = span


def add_pasted_documents(parts: Iterable[Part], tags: tuple[str, ...]) -> Iterator[Part]:
    """Yield `parts`, each preceded by its documents: the content of the elements in `tags` and `ATTACHMENT_TAGS`."""
    for part in parts:
        if part.role in ("user", "system") and part.kind == "value" and part.text and "</" in part.text:
            spans = _merge_spans(_find_element_spans(part.text, tags))
            yield from (PastedDocument(part, span, index) for index, span in enumerate(spans))
        yield part


@lru_cache(maxsize=16)
def _compile_tag_pattern(tags: Collection[str]) -> re.Pattern[str]:
    names = "|".join(map(re.escape, (*tags, *ATTACHMENT_TAGS, _REMINDER_TAG)))
    return re.compile(rf"<(/?)({names})(?:\s[^<>]*+)?(?<!/)>", re.IGNORECASE)


def _find_element_spans(text: str, tags: tuple[str, ...]) -> Iterator[_Span]:
    """A document can contain its own tags, so nested opening tags and unmatched closing tags stay inside the span."""
    opening_by_name: dict[str, re.Match[str]] = {}
    closed_start_by_name: dict[str, int] = {}
    for match in _compile_tag_pattern(tags).finditer(text):
        name = match[2].lower()
        if not match[1]:
            # Instructions mention a tag in the middle of a line, before the element itself.
            if name not in opening_by_name or not _is_at_line_boundary(opening_by_name[name]):
                opening_by_name[name] = match
            continue
        if opening := opening_by_name.pop(name, None):
            if name != _REMINDER_TAG:
                closed_start_by_name[name] = opening.end()
            elif prefix := _REMINDER_RESULT_PREFIX.match(text, opening.end()):
                closed_start_by_name[name] = prefix.end()
            else:
                closed_start_by_name.pop(name, None)
        if (start := closed_start_by_name.get(name, match.start())) < match.start():
            yield start, match.start()


def _is_at_line_boundary(tag: re.Match[str]) -> bool:
    text = tag.string
    return tag.start() == 0 or text[tag.start() - 1] == "\n" or text.startswith(("\n", "\r\n"), tag.end())


def _merge_spans(spans: Iterable[_Span]) -> list[_Span]:
    merged_spans: list[_Span] = []
    for start, end in sorted(spans):
        if merged_spans and start <= merged_spans[-1][1]:
            merged_spans[-1] = merged_spans[-1][0], max(end, merged_spans[-1][1])
        else:
            merged_spans.append((start, end))
    return merged_spans
