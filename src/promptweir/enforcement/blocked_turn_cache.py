"""Recognize a blocked turn when a client sends it again, as history or joined to the next prompt."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from promptweir.core.messages import Part
from promptweir.enforcement.digest_set import DigestSet
from promptweir.formats.conversation import Conversation

_MAX_PART_DISTANCE = 64
"""How many of a rejected conversation's last content parts can be recorded."""


class BlockedTurnCache:
    """Stores digests, and no text. Whitespace in user text is ignored. Workers that use the same `path` share entries.

    A part that is blocked alone is found again by checking it. The cache covers the parts that were blocked in
    context (by the probe, or joined to turns that are now more than `joined_turns` back), and the blocked prompts that
    a client has merged with the next one. `scope` identifies the model and the policy.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._digests = DigestSet(path)

    def add_parts(self, conversation: Conversation, parts: Iterable[Part], scope: str) -> None:
        """`parts` are matched by message index and text."""
        if not (part_keys := {(part.message, part.text) for part in parts}):
            return
        content_parts = conversation.content_parts
        if indexes := {index for index, part in enumerate(content_parts) if (part.message, part.text) in part_keys}:
            # A trailing system message is omitted, because a client can insert the next prompt before it.
            end = max(index for index, part in enumerate(content_parts) if index in indexes or part.role != "system")
            *_, digest = _compute_prefix_digests(content_parts[: end + 1], scope)
            self._digests.add_digest(digest)
            for index in indexes:
                self._digests.add_digest(_compute_part_digest(digest, index))

    def find_parts(self, conversation: Conversation, scope: str) -> list[Part]:
        """Return the parts of `conversation` that were blocked in an earlier request and that user text now follows."""
        if self._digests.is_empty:
            return []
        content_parts = conversation.content_parts
        # Only a prefix that user text follows is looked up, so a repeated request is rejected again.
        last_user_index = max((index for index, part in enumerate(content_parts) if part.role == "user"), default=0)
        indexes = {
            index
            for end, digest in enumerate(_compute_prefix_digests(content_parts[:last_user_index], scope), 1)
            if digest in self._digests
            for index in range(end)[-_MAX_PART_DISTANCE:]
            if _compute_part_digest(digest, index) in self._digests
        }
        parts = (content_parts[index] for index in sorted(indexes))
        return [part for part in parts if conversation.is_history_part(part) or conversation.is_merged_prompt(part)]

    def add_prompt(self, text: str, scope: str) -> None:
        self._digests.add_digest(hashlib.sha256(f"{scope}\0{_remove_whitespace(text)}".encode()).digest())

    def remove_prompt_prefixes(self, text: str, scope: str) -> str:
        """Remove from `text` each leading run of lines that `add_prompt` has recorded. The last line is retained."""
        empty_hasher, start, offset = hashlib.sha256(f"{scope}\0".encode()), 0, 0
        hasher = empty_hasher.copy()
        for line in text.rstrip().splitlines(keepends=True)[:-1]:
            offset += len(line)
            hasher.update(_remove_whitespace(line).encode())
            if hasher.digest() in self._digests:
                hasher, start = empty_hasher.copy(), offset
        return text[start:].lstrip() if start else text


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _compute_prefix_digests(parts: list[Part], scope: str) -> Iterator[bytes]:
    hasher = hashlib.sha256(scope.encode())
    for part in parts:
        text = _remove_whitespace(part.text or "") if part.role == "user" else part.text or ""
        hasher.update(f"{part.role} {len(text)} {text}".encode())
        yield hasher.digest()


def _compute_part_digest(prefix_digest: bytes, part_index: int) -> bytes:
    return hashlib.sha256(prefix_digest + part_index.to_bytes(4)).digest()
