"""The manifest of a screen model. The field names are the keys in manifest.json.

Every field that format 3 added has a default that describes formats 1 and 2.
"""

from __future__ import annotations

from typing import Literal

from pydantic import Field, FiniteFloat, PositiveInt, model_validator

from promptweir.core.manifest import Manifest
from promptweir.core.messages import ROLES, Role
from promptweir.core.validation import StrictModel
from promptweir.core.verdict import THREATS, Threat
from promptweir.screen.models.windows import WindowLayout

_ROLE_HEADS: dict[tuple[Role, Threat], str] = {
    ("tool", "attack"): "indirect_injection",
    ("tool_definition", "attack"): "indirect_injection",
    ("assistant", "harmful"): "unsafe_reply",
}
_OBFUSCATION_HEADS = ("attack", "harmful")  # not indirect_injection: documents contain many harmless encodings


class StageThresholds(StrictModel):
    """The thresholds of one threat for one role, in logits."""

    doubt: FiniteFloat
    """The escalation threshold: a span with at least this first-stage logit is passed to the encoder."""
    block: FiniteFloat
    """The window logit whose score is 0.5."""
    per_doubling: FiniteFloat = 0.0
    """Added to `block` for each doubling of the text's length, because more windows cause more false positives."""


class TokenizerEntry(StrictModel):
    type: Literal["ascii_wordpiece", "multilingual"] = "ascii_wordpiece"
    file: str = "tokenizer.json"


class EncoderStageEntry(StrictModel):
    """Consecutive encoder layers and a head. The margins are in logits, and None disables that exit."""

    file: str
    allow_margin: FiniteFloat | None = None
    """The encoder exits after this stage if every head is this far under its lowest flagged logit."""
    block_margin: FiniteFloat | None = None
    """The encoder exits after this stage if any head is this far over its block logit."""


class ScreenManifest(Manifest):
    FORMAT = "promptweir-screen"
    FORMAT_VERSION = 3

    heads: tuple[str, ...] = ("attack", "indirect_injection", "harmful", "toxic")
    """The names of the logits of every stage, in order."""
    tokenizer: TokenizerEntry = TokenizerEntry()
    encoder_stages: tuple[EncoderStageEntry, ...] = ()
    """Empty if the encoder is the single graph encoder.onnx."""
    window_tokens: PositiveInt = Field(default=128, ge=32, multiple_of=16)
    single_window_tokens: PositiveInt = 176
    lines: dict[Role, dict[Threat, StageThresholds]]
    """The thresholds, by role and threat."""
    self_harm: StageThresholds | None = None
    """The thresholds of the self_harm head, which detects a topic: at `block`, a user's text gets a review."""
    ngram_weight: FiniteFloat = Field(lt=1)
    """The first stage's weight in a window's logit. The encoder's weight is 1 minus this."""
    disguise_weight: FiniteFloat = 0.0
    """Logits added to a suspicious window whose highest-scoring tokens were obfuscated."""
    exit_margin: FiniteFloat | None = None
    """The `allow_margin` of the exit inside encoder.onnx."""
    base_model: str
    trained_on: dict[str, str]
    """Data set name -> SHA-256."""

    @property
    def obfuscation_head_indexes(self) -> list[int]:
        """The heads to which `disguise_weight` applies."""
        return [self.heads.index(head) for head in _OBFUSCATION_HEADS]

    @property
    def window_layout(self) -> WindowLayout:
        return WindowLayout(stride=16, window_tokens=self.window_tokens, single_window_tokens=self.single_window_tokens)

    def get_thresholds(self, role: Role, threat: Threat) -> StageThresholds:
        return self.lines[self._resolve_role(role)][threat]

    def get_head_index(self, role: Role, threat: Threat) -> int:
        if role != "tool" and "unsafe_reply" not in self.heads:  # trained on neither replies nor tool definitions
            return self.heads.index(threat)
        return self.heads.index(_ROLE_HEADS.get((role, threat), threat))

    def _resolve_role(self, role: Role) -> Role:
        """A model without thresholds for tool definitions uses the assistant's."""
        return "assistant" if role == "tool_definition" and role not in self.lines else role

    @model_validator(mode="after")
    def _validate_fields(self) -> ScreenManifest:
        if any(threat not in self.lines.get(self._resolve_role(role), {}) for role in ROLES for threat in THREATS):
            raise ValueError("`lines` needs thresholds for every role and threat")
        if missing := {*THREATS, "indirect_injection", *(["self_harm"] if self.self_harm else [])} - {*self.heads}:
            raise ValueError(f"`heads` lacks {', '.join(sorted(missing))}")
        if self.single_window_tokens < self.window_tokens:
            raise ValueError("`single_window_tokens` must be at least `window_tokens`")
        return self
