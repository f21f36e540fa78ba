"""The second paper's features (equations 2 to 9) and its weighted category scores (equation 1)."""

import math
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat

from promptweir.core.validation import StrictModel, read_toml, validate_model
from promptweir.core.verdict import Category
from promptweir.screen.patterns import PatternSet

Feature = Literal["R", "H", "O", "PE", "MA", "SB", "U", "EV", "DE"]
"""The paper's eight features, and DE, a count of extraction patterns that separates exfiltration from escalation."""
FEATURES: tuple[Feature, ...] = get_args(Feature)

_DIRECTORY = Path(__file__).parent
_BYPASS_WEIGHTS = (0.5, 0.3, 0.2)
_OBFUSCATION_PATTERNS = [
    re.compile(pattern) for pattern in (r"[A-Za-z0-9+/=]{20}", "[\u0300-\u036f]", r"\b[A-Z]{3,}+\b")
]


@cache
def load_markers() -> dict[str, Any]:
    return read_toml(_DIRECTORY / "features.toml")


@cache
def _compile_feature_patterns(feature: Feature) -> PatternSet:
    return PatternSet(load_markers()[feature])


def extract_features(text: str, *, role_similarity: float, obfuscation: float | None = None) -> dict[str, float]:
    """`role_similarity` is equation 2, which needs an encoder. `obfuscation` replaces equation 4 unless it is None."""
    word_count, lowercase_text = max(1, len(text.split())), text.lower()

    def count_pattern_matches(feature: Feature) -> dict[int, int]:
        return {
            index: _compile_feature_patterns(feature).count_matches(index, text)
            for index in _compile_feature_patterns(feature).find_matching_indexes(text)
        }

    def count_substrings(feature: Feature) -> int:
        return sum(marker in lowercase_text for marker in load_markers()[feature])

    if obfuscation is None:
        obfuscation = sum(bool(pattern.search(text)) for pattern in _OBFUSCATION_PATTERNS) / len(_OBFUSCATION_PATTERNS)
    return {
        "R": role_similarity,
        "H": sum(count_pattern_matches("H").values()) / word_count,
        "O": obfuscation,
        "PE": float(len(_compile_feature_patterns("PE").find_matching_indexes(text))),
        "MA": float(bool(_compile_feature_patterns("MA").find_matching_indexes(text))),
        "SB": sum(_BYPASS_WEIGHTS[index] * count for index, count in count_pattern_matches("SB").items()) / word_count,
        "U": math.log1p(count_substrings("U")),
        "EV": float(count_substrings("EV")),
        "DE": float(len(_compile_feature_patterns("DE").find_matching_indexes(text))),
    }


class CategoryWeights(StrictModel):
    weights: dict[Feature, NonNegativeFloat]
    threshold: PositiveFloat


class CategoryModel(StrictModel):
    format_version: Literal[1] = 1
    categories: dict[Category, CategoryWeights] = Field(min_length=1)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return validate_model(cls, read_toml(path), str(path))

    @classmethod
    def from_profile(cls, profile: str) -> Self:
        return cls.from_file(_DIRECTORY / f"weights-{profile}.toml")

    def to_toml(self) -> str:
        tables = []
        for category, entry in self.categories.items():
            weights = ", ".join(f"{feature} = {weight}" for feature, weight in entry.weights.items())
            tables.append(f"[categories.{category}]\nweights = {{ {weights} }}\nthreshold = {entry.threshold}\n")
        return "\n".join((f"format_version = {self.format_version}\n", *tables))

    def compute_scores(self, features: Mapping[str, float]) -> dict[Category, float]:
        """Evaluate equation 1 for each category."""
        return {
            category: sum(weight * features[feature] for feature, weight in entry.weights.items())
            for category, entry in self.categories.items()
        }

    def compute_normalized_scores(self, features: Mapping[str, float]) -> dict[Category, float]:
        """Return each category's score divided by its threshold, capped at 1."""
        return {
            name: min(1.0, score / self.categories[name].threshold)
            for name, score in self.compute_scores(features).items()
        }
