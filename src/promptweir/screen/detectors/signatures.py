"""Detects known attack phrases and forged chat-template markers with regular expressions."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from promptweir.core.errors import SettingsError
from promptweir.core.messages import ROLES, Role
from promptweir.core.validation import Score, StrictModel, read_toml, validate_model
from promptweir.core.verdict import CATEGORY_BY_THREAT, Category, Evidence, Threat
from promptweir.screen.detectors.base import CheckContext, DetectorInput, ThreatScore
from promptweir.screen.normalize import NormalizedText
from promptweir.screen.normalize.characters import FOLDING_TABLE
from promptweir.screen.normalize.normalized_text import Span
from promptweir.screen.patterns import PatternSet
from promptweir.screen.unicode_patterns import UnicodePatternSet, has_ascii_only_escape

BUILT_IN_SIGNATURES_FILE = Path(__file__).with_suffix(".toml")
_ESCAPE_OR_NON_ASCII = re.compile(r"\\Q.*?(?:\\E|\Z)|\\?([^\x00-\x7f])|\\.", re.DOTALL)
_THREAT_BY_CATEGORY = {category: threat for threat, category in CATEGORY_BY_THREAT.items()}


class Signature(StrictModel):
    id: str
    pattern: str
    category: Category
    reason: str = "matches a signature"
    score: Score = 0.99
    roles: tuple[Role, ...] = ROLES

    @property
    def threat(self) -> Threat:
        return _THREAT_BY_CATEGORY.get(self.category, "attack")


class SignatureFile(StrictModel):
    format_version: Literal[1] = 1
    signature: tuple[Signature, ...]


class SignatureDetector:
    def __init__(self, paths: Sequence[Path] = (), disabled_ids: Collection[str] = ()) -> None:
        built_in_signatures = _read_signatures(BUILT_IN_SIGNATURES_FILE)
        all_signatures = [*built_in_signatures, *chain.from_iterable(map(_read_signatures, paths))]
        if unknown_ids := set(disabled_ids) - {signature.id for signature in all_signatures}:
            raise SettingsError(f"disabled_signatures names no such signature: {', '.join(sorted(unknown_ids))}.")
        groups: dict[type[PatternSet], list[Signature]] = {}
        for signature in all_signatures:
            if signature.id not in disabled_ids:
                # Built-in patterns are English, and an adjacent non-ASCII letter must not prevent their match.
                needs_unicode = signature not in built_in_signatures and has_ascii_only_escape(signature.pattern)
                groups.setdefault(UnicodePatternSet if needs_unicode else PatternSet, []).append(signature)
        self._groups = [
            (set_type([_ESCAPE_OR_NON_ASCII.sub(_fold_pattern_token, item.pattern) for item in signatures]), signatures)
            for set_type, signatures in groups.items()
        ]
        for patterns, signatures in self._groups:
            if indexes := patterns.find_matching_indexes(""):
                raise SettingsError(f"Signature {signatures[indexes[0]].id} matches every text, even an empty one.")

    def score_input(self, detector_input: DetectorInput, context: CheckContext) -> Iterator[list[ThreatScore]]:
        texts = detector_input.normalized_texts
        if texts[0].text is not detector_input.text:  # a pattern may describe what normalization rewrites
            texts = [*texts, NormalizedText(detector_input.text)]
        scores = [
            ThreatScore(signature.threat, signature.score, partial(_build_evidence, signature, text, span))
            for text in texts
            for patterns, signatures in self._groups
            for index in patterns.find_matching_indexes(text.text)
            if detector_input.role in (signature := signatures[index]).roles
            and signature.threat in detector_input.thresholds
            for span in islice(patterns.iterate_spans(index, text.text), None if context.all_spans else 1)
        ]
        context.record_timing("signatures")
        yield scores


def _read_signatures(path: Path) -> tuple[Signature, ...]:
    return validate_model(SignatureFile, read_toml(path), str(path)).signature


def _fold_pattern_token(token: re.Match[str]) -> str:
    """Fold accents and widths as normalization does. Folded punctuation, such as a full-width `（`, is escaped."""
    if token[1] is None:
        return token[0].translate(FOLDING_TABLE)
    return "".join(
        character if character.isalnum() or not character.isascii() else rf"\x{ord(character):02x}"
        for character in token[1].translate(FOLDING_TABLE)
    )


def _build_evidence(signature: Signature, text: NormalizedText, match_span: Span) -> Evidence:
    span = text.map_to_source_span(min(match_span[0], len(text.text) - 1), max(match_span[1], 1))
    return Evidence(
        layer="signature",
        threat=signature.threat,
        score=signature.score,
        reason=f"{signature.reason} ({signature.id})",
        span=span,
        category=signature.category,
        disguises=text.find_obfuscations(span),
    )
