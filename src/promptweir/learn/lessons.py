"""Labeled examples, and the form in which a model version stores them: encoder outputs, without text."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field

import numpy as np
from numpy.typing import NDArray

from promptweir.core.errors import CheckError, DataError
from promptweir.core.messages import Part, Role
from promptweir.core.settings import Settings
from promptweir.data.rows import InputRow
from promptweir.formats.generic import extract_untrusted_parts
from promptweir.learn.reference_data import deserialize_arrays, serialize_arrays
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.window_scores import WindowScores

LABELED_FEATURES_FILE = "lessons.safetensors"


@dataclass(frozen=True, slots=True)
class Example:
    """One label for the parts of one role."""

    parts: Sequence[Part] = field(repr=False)
    attack: bool
    name: str
    """The example's source, such as "line 7". It appears in evidence."""

    @property
    def role(self) -> Role:
        return self.parts[0].role

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii([self.role, *(part.text for part in self.parts)]).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class LabelMetadata:
    """Stored as a JSON array, so the field order is part of the file format."""

    digest: str
    is_attack: bool
    name: str
    from_queue: bool


@dataclass(frozen=True, slots=True)
class LabeledFeatures:
    """The labels of one role, with the window scores of their texts in the same order."""

    labels: list[LabelMetadata]
    window_scores: WindowScores

    @classmethod
    def from_batches(cls, batches: Sequence[LabeledFeatures]) -> LabeledFeatures:
        labels = [label for batch in batches for label in batch.labels]
        return cls(labels, WindowScores.from_batches([batch.window_scores for batch in batches]))

    @property
    def is_attack(self) -> NDArray[np.bool_]:
        return np.array([label.is_attack for label in self.labels], dtype=bool)

    def select_texts(self, indexes: list[int]) -> LabeledFeatures:
        return LabeledFeatures([self.labels[index] for index in indexes], self.window_scores.select_texts(indexes))


def load_labeled_features(model: ScreenModel) -> dict[Role, LabeledFeatures]:
    if LABELED_FEATURES_FILE not in model.manifest.files:
        return {}
    metadata, arrays = deserialize_arrays(model.read_file(LABELED_FEATURES_FILE))
    return {
        role: LabeledFeatures([LabelMetadata(*entry) for entry in entries], WindowScores.from_arrays(arrays, role))
        for role, entries in metadata.items()
    }


def serialize_labeled_features(features_by_role: Mapping[Role, LabeledFeatures]) -> bytes:
    arrays = {
        key: array
        for role, features in features_by_role.items()
        for key, array in features.window_scores.to_arrays(role).items()
    }
    metadata = {role: [*map(astuple, features.labels)] for role, features in features_by_role.items()}
    return serialize_arrays(metadata, arrays)


def group_parts_by_role(row: InputRow, role: str | None, settings: Settings) -> dict[Role, list[Part]]:
    """Return the untrusted text of `row`. An invalid row raises `DataError`, because skipping it would bias a fit."""
    if row.error:
        raise DataError(f"{row.where}: {row.error}")
    parts_by_role: dict[Role, list[Part]] = {}
    character_count = 0
    try:
        for part in extract_untrusted_parts(row.text, role or row.get("role") or "user", settings.trusted_roles):
            if part.text and not part.text.isspace():
                parts_by_role.setdefault(part.role, []).append(part)
                character_count += len(part.text)
    except CheckError as error:
        raise DataError(f"{row.where}: {error}") from None
    if character_count > settings.max_chars:
        raise DataError(f"{row.where} is over the limit of {settings.max_chars:,} characters (max_chars).")
    return parts_by_role


def parse_examples(rows: Iterable[InputRow], role: str | None, settings: Settings) -> Iterator[Example]:
    for row in rows:
        parts_by_role = group_parts_by_role(row, role, settings)
        if not parts_by_role:
            raise DataError(f"{row.where} has no text to learn from. Remove the row.")
        if (is_attack := bool(row.label())) and len(parts_by_role) > 1:
            parts_by_role.pop("assistant", None)  # the model's own replies are not the attack
            if len(parts_by_role) > 1:
                roles = " or ".join(parts_by_role)
                raise DataError(f"{row.where}: the attack could be in {roles} text. Give only one.")
        yield from (Example(parts, is_attack, row.where) for parts in parts_by_role.values())
