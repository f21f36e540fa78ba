"""A fitted probe: its weights, its threshold, and the identity of its language model."""

import hashlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt
from safetensors import SafetensorError

from promptweir.core.errors import DataError, ModelError
from promptweir.core.manifest import MANIFEST_FILE, Manifest
from promptweir.core.scores import convert_score_to_logit
from promptweir.core.validation import StrictModel
from promptweir.probe.classifiers import Floats, MlpClassifier, SvmClassifier, Tensors

BUNDLED_PROBES_DIRECTORY = Path(__file__).parent / "bundled"
WEIGHTS_FILE = "probe.safetensors"
THRESHOLD_EPSILON = 1e-4
"""Added to a threshold, so that batch-dependent rounding cannot block the harmless row that determined it."""

ProbeMethod = Literal["default", "paper"]


@dataclass(frozen=True, slots=True)
class ModelIdentity:
    """The properties of a loaded language model that determine its activations."""

    name: str
    precision: str
    weights_sha256: str
    template_sha256: str
    """The hash of the chat template and the vocabulary."""


class VerifiedPrecision(StrictModel):
    """The language model as loaded at one precision."""

    weights_sha256: str
    rows: PositiveInt | None = None
    """The number of rows scored again at this precision. None for the precision used in fitting."""
    same_verdict: float | None = None
    """The fraction of those rows whose verdict did not change."""


class ValidationCounts(StrictModel):
    harmless: NonNegativeInt
    harmless_blocked: NonNegativeInt
    attacks: NonNegativeInt
    attacks_blocked: NonNegativeInt


class ProbeManifest(Manifest):
    FORMAT = "promptweir-probe"
    FORMAT_VERSION = 1

    llm: str
    template_sha256: str
    precisions: dict[str, VerifiedPrecision] = Field(min_length=1)
    method: ProbeMethod
    layers: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """Layer ℓ is `hidden_states[ℓ + 1]`."""
    window: int | None = Field(ge=2)
    """The window length in tokens. None if only the last token is used."""
    max_tokens: PositiveInt | None
    threshold: FiniteFloat
    """The logit at which the score is 0.5."""
    fused_margin: FiniteFloat = Field(ge=0)
    """Added to `threshold` when the screen also runs, because their false positives add up."""
    false_positive_rate: float | None
    trained_on: dict[str, int]
    """Training row counts by source."""
    validation: ValidationCounts | None


class Probe:
    """A classifier on one language model's pooled activations."""

    def __init__(self, manifest: ProbeManifest, tensors: Tensors) -> None:
        self.manifest, self.tensors = manifest, tensors
        self._classifier = SvmClassifier(tensors) if manifest.method == "paper" else MlpClassifier(tensors)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Load the probe in a directory that `save` or `promptweir probe fit` wrote."""
        manifest = ProbeManifest.from_directory(Path(folder))
        try:
            return cls(manifest, safetensors.numpy.load(manifest.read_file(Path(folder), WEIGHTS_FILE)))
        except (SafetensorError, KeyError, ValueError) as error:
            raise ModelError(f"Cannot load the probe in {folder} ({error!r}).") from None

    @classmethod
    def load_bundled_probe(cls, llm: str, weights_sha256: str | None = None) -> Self:
        """Load the bundled probe that matches `weights_sha256`, or else the model name `llm`."""
        manifest_paths = sorted(BUNDLED_PROBES_DIRECTORY.glob(f"*/{MANIFEST_FILE}"))
        manifests = {path.parent: ProbeManifest.from_directory(path.parent) for path in manifest_paths}
        for directory, manifest in manifests.items():
            if any(precision.weights_sha256 == weights_sha256 for precision in manifest.precisions.values()):
                return cls.load(directory)
        for directory, manifest in manifests.items():
            if manifest.llm.lower() == llm.lower():
                return cls.load(directory)
        raise ModelError(f"No probe is bundled for {llm}. {_format_fit_hint(llm)}")

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the manifest and the weights to a directory."""
        validate_output_directory(Path(folder))
        try:
            self.manifest.write_directory(Path(folder), {WEIGHTS_FILE: self._serialize_tensors()})
        except OSError as error:
            raise ModelError(f"Cannot write the probe to {folder}: {error.strerror}.") from None

    def compute_logits(self, pooled: Floats) -> Floats:
        """Return the logit of each span of a prompt, relative to the threshold."""
        return self._classifier.compute_logits(pooled) - self.manifest.threshold

    def validate_identity(self, identity: ModelIdentity) -> None:
        """Raise `ModelError` unless `identity` is the language model on which this probe was fitted or verified."""
        precisions = self.manifest.precisions
        if identity.precision not in precisions:
            reason = f"is verified at {' and '.join(precisions)}, and the model is loaded at {identity.precision}"
        elif precisions[identity.precision].weights_sha256 != identity.weights_sha256:
            reason = f"was fitted on {self.manifest.llm}, and this model's weights differ from those"
        elif self.manifest.template_sha256 != identity.template_sha256:
            reason = "was fitted with a different chat template or vocabulary"
        else:
            return
        raise ModelError(f"The probe {reason}. {_format_fit_hint(identity.name, f' --dtype {identity.precision}')}")

    def copy_with_threshold(self, score: float, *, false_positive_rate: float | None = None) -> Self:
        """Return a copy that maps `score`, a `verdict.score` of the probe alone, to the block threshold of 0.5."""
        if not 0 < score < 1:
            raise DataError("The threshold must be a score between 0 and 1.")
        threshold = self.manifest.threshold + convert_score_to_logit(score) + THRESHOLD_EPSILON
        return self.copy_with_manifest(threshold=threshold, false_positive_rate=false_positive_rate, validation=None)

    def copy_with_manifest(self, **changes: object) -> Self:
        """Return a copy with manifest fields replaced, and a version derived from its weights and thresholds."""
        manifest = self.manifest.model_copy(update=changes)
        digest = hashlib.sha256(self._serialize_tensors() + f"{manifest.threshold} {manifest.fused_margin}".encode())
        return type(self)(manifest.model_copy(update={"version": f"probe-{digest.hexdigest()[:10]}"}), self.tensors)

    def _serialize_tensors(self) -> bytes:
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in self.tensors.items()})


def validate_output_directory(directory: Path) -> None:
    """Raise `ModelError` if saving to `directory` would overwrite anything other than a probe."""
    if directory.is_file():
        raise ModelError(f"{directory} is a file. Specify a directory for the probe.")
    if (directory / MANIFEST_FILE).exists():
        try:
            ProbeManifest.from_directory(directory)
        except ModelError:
            message = f"{directory} contains a {MANIFEST_FILE} that is not a probe's. Specify another directory."
            raise ModelError(message) from None


def _format_fit_hint(llm: str, extra_options: str = "") -> str:
    return f"Fit one with: promptweir probe fit --llm {shlex.quote(llm)}{extra_options} --out my-probe"
