"""`ReviewItem`, and the selection of the verdicts that are queued."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from promptweir.core.allowlist import compute_text_digest
from promptweir.core.messages import Part, Role
from promptweir.core.settings.review import ReviewSettings
from promptweir.core.verdict import DEFAULT_POLICY_NAME, Action, Verdict
from promptweir.store.prioritization import MIN_UNCERTAINTY, compute_uncertainty

SelectionReason = Literal["unsure", "sample_allowed", "sample_blocked"]
LABEL_NAMES = ("harmless", "attack")
_MAX_EVIDENCE_COUNT = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class ReviewItem:
    """One text in the review queue. The field names are database columns and JSON keys."""

    id: str
    """The id of the first verdict on this text."""
    text: str = field(repr=False)
    excerpt: bool = False
    """Whether `text` was truncated to `review.max_text_chars` around the evidence."""
    role: Role
    action: str
    score: float
    category: str | None
    evidence: list[dict[str, Any]]
    """Each entry has the keys `start`, `end`, `layer` and `reason`."""
    model_version: str
    source: str
    reason: SelectionReason
    priority: float
    first_seen: float
    last_seen: float
    times_seen: int = 1
    label: int | None = None
    """1 for an attack, 0 for a harmless text, None while the item is pending."""
    reviewer: str | None = None
    labeled_at: float | None = None
    policy: str = DEFAULT_POLICY_NAME
    is_queued: bool = True
    """False if the item is stored only so that a block's id can be looked up."""
    last_blocked: float = 0
    text_digests: str = field(default="", repr=False)
    """The allowlist digests of the complete strings from which `text` was taken, separated by spaces."""
    verdict_id: str | None = field(default=None, compare=False)
    """The id that the client received with a block. It is set on a new item, and on the result of a lookup."""


def sample_review_item(verdict: Verdict, settings: ReviewSettings, source: str) -> ReviewItem | None:
    """Return an item if `verdict` is a block or is selected for review.

    This runs on the check's thread, so it only slices and hashes text.
    """
    reason: SelectionReason
    if verdict.action is Action.REVIEW and not verdict.evidence:  # caused by an unchecked part, which has no text
        reason, sampling_rate = "sample_allowed", settings.sample_allowed
    elif verdict.action is Action.REVIEW or compute_uncertainty(verdict.score) >= MIN_UNCERTAINTY:
        reason, sampling_rate = "unsure", 1.0
    elif verdict.blocked:
        reason, sampling_rate = "sample_blocked", settings.sample_blocked
    else:
        reason, sampling_rate = "sample_allowed", settings.sample_allowed
    is_sampled = random.random() < sampling_rate
    if not settings.store_text or not (is_sampled or verdict.blocked):
        return None
    item = create_review_item(verdict, reason, source, settings.max_text_chars)
    if not verdict.blocked:
        return item
    if item is None:
        item, is_sampled = _build_item(verdict, reason, source, [], "", []), False
    causes = [("error", verdict.error)] if verdict.error else []
    causes += [(evidence.layer, evidence.reason) for evidence in verdict.evidence[:_MAX_EVIDENCE_COUNT]]
    causes += [("unchecked", f"{part.part} was not checked: {part.reason}") for part in verdict.unchecked[:1]]
    evidence = item.evidence or [{"start": 0, "end": 0, "layer": layer, "reason": text} for layer, text in causes]
    return replace(item, is_queued=is_sampled, evidence=evidence, last_blocked=item.first_seen, verdict_id=verdict.id)


def create_review_item(verdict: Verdict, reason: SelectionReason, source: str, max_chars: int) -> ReviewItem | None:
    """Return an item with at most `max_chars` characters around the evidence, or None if `verdict` has no text."""
    if not (parts := _select_relevant_parts(verdict)):
        return None
    part_offsets, joined_length = {}, 0
    for part in parts:
        part_offsets[part.message, part.path] = joined_length
        joined_length += len(part.text or "") + 1
    spans = [
        (part_offset + evidence.span[0], part_offset + evidence.span[1], evidence)
        for evidence in verdict.evidence[:_MAX_EVIDENCE_COUNT]
        if (part_offset := part_offsets.get((evidence.message, evidence.part))) is not None
    ]
    full_text = "\n".join([part.text or "" for part in parts])
    excerpt_start = max(0, min(spans[0][0] - max_chars // 4, len(full_text) - max_chars)) if spans else 0
    text = full_text[excerpt_start : excerpt_start + max_chars]
    highlights = [
        {
            "start": max(0, start - excerpt_start),
            "end": min(len(text), end - excerpt_start),
            "layer": evidence.layer,
            "reason": evidence.reason,
        }
        for start, end, evidence in spans
        if start < excerpt_start + len(text) and end > excerpt_start
    ]
    return _build_item(verdict, reason, source, parts, text, highlights)


def _build_item(
    verdict: Verdict, reason: SelectionReason, source: str, parts: list[Part], text: str, evidence: list[dict[str, Any]]
) -> ReviewItem:
    now = time.time()
    return ReviewItem(
        id=verdict.id,
        text=text,
        excerpt=len(text) < sum(len(part.text or "") + 1 for part in parts) - 1,
        text_digests=" ".join(compute_text_digest(part.text or "", part.role) for part in parts),
        role=parts[0].role if parts else "user",
        policy=verdict.policy,
        action=verdict.action.value,
        score=verdict.score,
        category=verdict.category,
        evidence=evidence,
        model_version=verdict.model_version,
        source=source,
        reason=reason,
        priority=compute_uncertainty(verdict.score) if reason == "unsure" else random.random(),
        first_seen=now,
        last_seen=now,
    )


def _select_relevant_parts(verdict: Verdict) -> list[Part]:
    """Return the parts that the strongest evidence refers to, or else the longest part of the last message.

    A label applies to the text of one role, so the rest of the conversation is never stored.
    """
    text_parts = [part for part in verdict.parts if part.text and not part.text.isspace()]
    if verdict.evidence:
        # Evidence that spans several parts has one entry for each part, all with the same score and reason.
        strongest = verdict.evidence[0]
        locations = {
            (evidence.message, evidence.part)
            for evidence in verdict.evidence
            if (evidence.score, evidence.reason) == (strongest.score, strongest.reason)
        }
        if parts := [part for part in text_parts if (part.message, part.path) in locations]:
            return [part for part in parts if part.role == parts[-1].role]
    last_part = max(text_parts, key=lambda part: (part.message, len(part.text or "")), default=None)
    return [last_part] if last_part else []
