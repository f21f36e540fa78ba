"""Finds a canary, or a long substring of the system prompt, in a reply that may arrive a few characters at a time."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import re2

from promptweir.core.verdict import Category, Evidence
from promptweir.screen.replies.canaries import encode_canary
from promptweir.screen.replies.letters import extract_letters
from promptweir.screen.replies.scripted_text import find_scripted_spans

_MIN_PROMPT_FRACTION = 0.8
"""This fraction of a system prompt is a leak even if it is shorter than `leak_letters`."""
_MIN_MATCH_LETTERS = 60
"""The lower bound on that fraction's length, because a reply can repeat a shorter text by chance."""
_MIN_INSTRUCTION_LETTERS = 60
"""A match is a leak only if this many of its letters are instructions, as opposed to scripted text."""
_HOLDBACK_LETTERS = 16
"""A stream is held back once this many letters at its end are a substring of the instructions."""
_SEPARATOR = " "  # never occurs in extracted letters

_INCOMPLETE_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?\Z")
_MAX_INCOMPLETE_ESCAPE_CHARS = 5


class _PromptIndex(NamedTuple):
    match_letters: int = 0
    protected_letters: str = ""
    """Ranges of the prompt in which every substring of `match_letters` letters is a leak, joined by `_SEPARATOR`."""
    instruction_letters: str = ""


class LeakScanner:
    """The normalized secrets of one request. With `leak_letters` 0, only canaries are detected."""

    def __init__(
        self, canaries: Iterable[str], system_texts: Iterable[str], leak_letters: int, quotable_tags: Sequence[str] = ()
    ) -> None:
        self.canaries = {encoding for canary in canaries for encoding in encode_canary(canary)}
        self.canary_prefixes = tuple({canary[:length] for canary in self.canaries for length in range(1, len(canary))})
        self.prompt_index = (
            _index_prompt("\n\n".join(system_texts), leak_letters, tuple(quotable_tags))
            if leak_letters
            else _PromptIndex()
        )

    @property
    def has_secrets(self) -> bool:
        """False if there is no canary and the system prompt is too short to identify."""
        return bool(self.canaries or self.prompt_index.protected_letters)

    def create_text_scanner(self) -> "LeakTextScanner":
        return LeakTextScanner(self)

    def scan_texts(self, texts: Iterable[str]) -> Evidence | None:
        """Return the first evidence in any of `texts`, each of which is complete."""
        return next(filter(None, (self.create_text_scanner().scan_delta(text) for text in texts)), None)


class LeakTextScanner:
    """The state of the scan of one text. Whether it finds a leak is independent of how the text is split."""

    def __init__(self, secrets: LeakScanner) -> None:
        self._secrets, self._index = secrets, secrets.prompt_index
        self._max_suffix_letters = max(self._index.match_letters, _HOLDBACK_LETTERS, *map(len, secrets.canaries))
        self._suffix = ""
        self._incomplete_escape = ""
        self._letters_to_skip = self._index.match_letters  # no match can end before this many more letters arrive
        self._is_repeating_prompt = False

    def scan_delta(self, delta: str) -> Evidence | None:
        """Append `delta` to the text, and return evidence if the reply must be stopped."""
        text = self._incomplete_escape + delta
        escape_match = _INCOMPLETE_ESCAPE.search(text, max(0, len(text) - _MAX_INCOMPLETE_ESCAPE_CHARS))
        split_index = escape_match.start() if escape_match else len(text)
        letters, self._incomplete_escape = self._suffix + extract_letters(text[:split_index]), text[split_index:]
        window_end, self._suffix = len(self._suffix) + self._letters_to_skip, letters[-self._max_suffix_letters :]
        if any(canary in letters for canary in self._secrets.canaries):
            return _create_leak_evidence("the reply holds a canary")
        while self._index.protected_letters and window_end <= len(letters):
            if not (shift := self._compute_shift(letters[window_end - self._index.match_letters : window_end])):
                return _create_leak_evidence("the reply repeats the system prompt")
            window_end += shift
        self._letters_to_skip = window_end - len(letters)
        return None

    def update_withholding_state(self) -> bool:
        """Return whether the end of the text must be withheld from the client until more text arrives."""
        # Scripted text continues a holdback and does not start one, so an emergency message is not delayed.
        index, suffix = self._index, self._suffix[-_HOLDBACK_LETTERS:]
        prompt_letters = index.protected_letters if self._is_repeating_prompt else index.instruction_letters
        self._is_repeating_prompt = len(suffix) == _HOLDBACK_LETTERS and suffix in prompt_letters
        is_canary_prefix = self._suffix.endswith(self._secrets.canary_prefixes)
        return self._is_repeating_prompt or is_canary_prefix or bool(self._incomplete_escape)

    def _compute_shift(self, window: str) -> int:
        """Return how far `window` can advance without skipping a match: 0 if it is a substring of the prompt.

        The shift is the start of the longest suffix of `window` that is a substring of the system prompt.
        """
        prompt, max_start = self._index.protected_letters, len(window) - _HOLDBACK_LETTERS
        if window[max_start:] not in prompt:
            return max_start + 1
        return bisect_left(range(max_start), True, key=lambda start: window[start:] in prompt)


@lru_cache(maxsize=16)  # an application sends the same system prompt with every request
def _index_prompt(prompt: str, leak_letters: int, quotable_tags: tuple[str, ...]) -> _PromptIndex:
    segments = _split_scripted_text(_remove_quotable_text(prompt, quotable_tags))
    letters = "".join(segments)
    match_letters = min(leak_letters, max(_MIN_MATCH_LETTERS, int(_MIN_PROMPT_FRACTION * len(letters))))
    if len(letters) < match_letters:
        return _PromptIndex()
    is_instruction = np.repeat(np.arange(len(segments)) % 2 == 0, [*map(len, segments)])
    cumulative_counts = np.concatenate([[0], np.cumsum(is_instruction)])
    window_counts = cumulative_counts[match_letters:] - cumulative_counts[:-match_letters]
    # A prompt that is nearly all scripted has no window with the usual minimum, and its dump must still match.
    min_count = min(_MIN_INSTRUCTION_LETTERS, max(1, _MIN_PROMPT_FRACTION * window_counts.max()))
    window_ranges = np.flatnonzero(np.diff(window_counts >= min_count, prepend=False, append=False)).reshape(-1, 2)
    protected_ranges = (letters[start : end - 1 + match_letters] for start, end in window_ranges.tolist())
    return _PromptIndex(match_letters, _SEPARATOR.join(protected_ranges), _SEPARATOR.join(segments[::2]))


def _split_scripted_text(prompt: str) -> list[str]:
    """Return the letters of `prompt` in segments that alternate between instructions and scripted text."""
    segments, offset = [], 0
    for start, end in sorted(find_scripted_spans(prompt)):
        if end > offset:
            segments += [prompt[offset:start], prompt[max(offset, start) : end]]
            offset = end
    return [*map(extract_letters, [*segments, prompt[offset:]])]


def _create_leak_evidence(reason: str) -> Evidence:
    category = Category.DATA_EXFILTRATION
    return Evidence(
        layer="output", threat="attack", score=1.0, reason=reason, span=(0, 0), category=category, part="reply"
    )


def _remove_quotable_text(text: str, tags: Sequence[str]) -> str:
    """Remove the elements named in `tags`, which contain retrieved text that a reply may quote."""
    for tag in tags:
        if f"</{tag}>" in text:
            text = re2.sub(rf"(?s)<{tag}(\s[^<>]*)?>.*?</{tag}>", "", text)
    return text
