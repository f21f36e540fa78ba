"""The two fixed data sets that ship with a model, stored as encoder outputs without their text.

The regularization set constrains a fit. The regression set is never fitted to, and measures the cost of a change.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from promptweir.core.errors import ModelError
from promptweir.core.messages import Role
from promptweir.screen.models.loader import ScreenModel
from promptweir.screen.window_scores import WindowScores

REFERENCE_DATA_FILE = "frozen.safetensors"


@dataclass(frozen=True, slots=True)
class ReferenceSlice:
    """Rows of one kind, such as "real users" or "injection"."""

    name: str
    is_attack: bool
    is_document: bool
    window_scores: WindowScores

    def applies_to_role(self, role: Role) -> bool:
        return self.is_document == (role in ("tool", "tool_definition"))


@dataclass(frozen=True, slots=True)
class ReferenceData:
    regularization_set: list[ReferenceSlice]
    regression_set: list[ReferenceSlice]

    @classmethod
    def from_model(cls, model: ScreenModel) -> ReferenceData:
        if REFERENCE_DATA_FILE not in model.manifest.files:
            raise ModelError(
                f"The model in {model.directory} has no {REFERENCE_DATA_FILE}, which `learn` and `calibrate` require. "
                "The training recipe writes it."
            )
        metadata, arrays = deserialize_arrays(model.read_file(REFERENCE_DATA_FILE))

        def load_slices(key: str) -> list[ReferenceSlice]:
            return [
                ReferenceSlice(
                    entry["name"],
                    entry["attack"],
                    entry["documents"],
                    WindowScores.from_arrays(arrays, f"{key}.{index}"),
                )
                for index, entry in enumerate(metadata[key])
            ]

        return cls(load_slices("anchors"), load_slices("regression"))

    def to_bytes(self) -> bytes:
        metadata, arrays = {}, dict[str, NDArray[Any]]()
        for key, slices in (("anchors", self.regularization_set), ("regression", self.regression_set)):
            metadata[key] = [
                {"name": item.name, "attack": item.is_attack, "documents": item.is_document} for item in slices
            ]
            for index, item in enumerate(slices):
                arrays |= item.window_scores.to_arrays(f"{key}.{index}")
        return serialize_arrays(metadata, arrays)


def serialize_arrays(metadata: Any, arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Return one safetensors file that contains `arrays` and the JSON encoding of `metadata`."""
    encoded_metadata = np.frombuffer(json.dumps(metadata).encode(), dtype=np.uint8)
    return safetensors.numpy.save({**arrays, "notes": encoded_metadata, "format_version": np.array([1])})


def deserialize_arrays(data: bytes) -> tuple[Any, dict[str, NDArray[Any]]]:
    arrays = safetensors.numpy.load(data)
    if arrays.pop("format_version", [1])[0] != 1:
        raise ModelError("The model's stored window scores have a later format version. Upgrade promptweir.")
    return json.loads(arrays.pop("notes").tobytes()), arrays
