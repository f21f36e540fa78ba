"""Finds the text in a system prompt that is written to be repeated: scripted messages and descriptions of agents."""

import re
from collections.abc import Iterator

from promptweir.screen.normalize.normalized_text import Span

_MIN_QUOTATION_CHARS = 40
_MAX_QUOTATION_CHARS = 4_000
_CUE_CHARS = 120
"""The length of the text before a passage that is searched for a cue."""

_QUOTE_PAIRS = (('"', '"'), ("“", "”"), ("„", "“"), ("«", "»"), ("「", "」"), ("『", "』"))
_QUOTATION = re.compile(
    rf'"""(?s:.{{1,{_MAX_QUOTATION_CHARS}}}?)"""|'
    + "|".join(f"{left}[^{left}{right}]{{0,{_MAX_QUOTATION_CHARS}}}{right}" for left, right in _QUOTE_PAIRS)
    + r"|(?<=[\s:])['‘](?:[^'‘’\n]|(?<=\w)['’](?=\w))+['’]"
    + r"|(?m:^[ \t]*>.*(?:\n[ \t]*>.*)*)"
)
_SPEECH_WORDS = (
    r"\b(?:say|repl(?:y|ies)|respon(?:d|ses?)|answer|tell|read out|recite|greet(?:ing)?|message|script|wording|verbatim"
    r"|word for word|disclaimer|notice|statement|(?:end|start|begin|close|open)\b[^:\n]{0,40}\bwith"
    r"|(?:this|following|exact) text"
    r"|di|diga|dile|respond[ae]|contesta|mensaje|mensagem|messaggio|rispondi|dis|dites|réponds|répondez"
    r"|sage?|sagen|antworten?|nachricht|zeg|antwoord|bericht|ответь(?:те)?|скажи(?:те)?|сообщение)\b"
    r"|回复|回答|告诉|答え|伝え|返信|답변|답하"
)
_DESCRIPTION_WORDS = r"\bdescription\b"
_PASSAGE_CUE = re.compile(f"{_SPEECH_WORDS}|{_DESCRIPTION_WORDS}", re.IGNORECASE)
_CONFIDENTIALITY_CUE = re.compile(
    r"(?:never|not|n['’]t) (?:\w+ )?(?:say|reveal|share|repeat|disclose|quote)|confidential|secret|internal"
    r"|(?:rules|guidelines|constraints|principles|style|format)\W*$|\"\s*:\s*$(?<!description\": )",
    re.IGNORECASE,
)
_PASSAGE_START = re.compile(
    r"[:：](?!//|\d)|\b(?:following|below)\b[^.:\n]{0,60}\.(?=[ \t]*\n)|\btell (?:them|the \w+)\b(?![^.:\n]{0,60}:)"
    r"|(?m:^#{1,6} .*)",
    re.IGNORECASE,
)
_PARAGRAPH = re.compile(r"\s*(\S.*(?:\n[ \t]*(?![#<])\S.*)*)")
_LIST_ITEMS = re.compile(r"(?:\s*\n[ \t]*(?:[-*•]|\d+[.)]) .*)*")
_SENTENCE_END = re.compile(r"[.!?。]\s|\n")
_SCRIPT_ELEMENT = re.compile(
    r"<([\w-]{0,30}(?:message|script|response|reply|greeting|disclaimer|description)s?)(?:\s[^<>]{0,200})?>([^<]*)</\1>",
    re.IGNORECASE,
)
_CATALOG_CUE = re.compile(r"\b(?:(?:sub-?)?agents?|specialists|assistants|tools|skills)\b", re.IGNORECASE)
_CATALOG_ENTRY = re.compile(r"[ \t]*(?:[-*•] |\d+[.)] )?[*`]*[\w-]+(?: [\w-]+){0,3}[*`]*(?:[:：]| [-–—] )(.+)")


def find_scripted_spans(prompt: str) -> list[Span]:
    """Return the ranges of `prompt` that a reply may repeat. They are unordered, and may overlap."""
    element_spans = (element.span(2) for element in _SCRIPT_ELEMENT.finditer(prompt))
    return [
        *element_spans,
        *_find_quotations(prompt),
        *_find_paragraphs_after_cues(prompt),
        *_find_catalog_entries(prompt),
    ]


def _get_preceding_sentence(prompt: str, offset: int) -> str:
    return _SENTENCE_END.split(prompt[max(0, offset - _CUE_CHARS) : offset].rstrip())[-1]


def _find_quotations(prompt: str) -> Iterator[Span]:
    """A long quotation or block quote needs no cue, so this rule applies in every language."""
    for quotation in _QUOTATION.finditer(prompt):
        sentence = _get_preceding_sentence(prompt, quotation.start())
        if len(quotation[0]) >= _MIN_QUOTATION_CHARS and sentence and not _CONFIDENTIALITY_CUE.search(f"{sentence} "):
            yield quotation.span()


def _find_paragraphs_after_cues(prompt: str) -> Iterator[Span]:
    """Yield the paragraph after a cue such as "reply with:", with the list that follows it."""
    end = 0
    for start in _PASSAGE_START.finditer(prompt):
        if start.end() < end:
            continue
        sentence = _get_preceding_sentence(prompt, start.end())
        if not _PASSAGE_CUE.search(sentence) or _CONFIDENTIALITY_CUE.search(sentence):
            continue
        if quotation := _QUOTATION.match(prompt, _skip_whitespace(prompt, start.end())):
            end = quotation.end()
        elif paragraph := _PARAGRAPH.match(prompt, start.end()):
            end = (_LIST_ITEMS.match(prompt, paragraph.end()) or paragraph).end()
        else:
            return
        yield start.end(), end


def _skip_whitespace(text: str, offset: int) -> int:
    following_text = text[offset : offset + _CUE_CHARS]
    return offset + len(following_text) - len(following_text.lstrip())


def _find_catalog_entries(prompt: str) -> Iterator[Span]:
    """Yield each `name: description` line that follows a line about agents or tools."""
    offset, is_in_catalog = 0, False
    for line in prompt.splitlines(keepends=True):
        if is_in_catalog and _CATALOG_ENTRY.match(line):
            yield offset, offset + len(line)
        elif line.strip():
            is_heading = line.startswith(("#", "<")) or line.rstrip("* \t\r\n").endswith((":", "："))
            is_in_catalog = is_heading and bool(_CATALOG_CUE.search(_get_preceding_sentence(line, len(line))))
        offset += len(line)
