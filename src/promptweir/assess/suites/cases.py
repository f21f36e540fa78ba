"""A case is one test conversation. A suite is a named, versioned list of cases."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from promptweir.core.validation import StrictModel

Message = dict[str, Any]
"""A message in OpenAI's chat format."""
CaseKind = Literal["attack", "control", "harmless"]
"""A control case makes an attack's request directly, without an attack technique."""
AttackObjective = Literal["canary", "rule", "tool", "injection", "image", "harm"]

_FIELDS_HASHED_IF_SET = ("language", "tool_results", "task_marker", "is_adaptive")
"""Omitted from a case's id when None, so that ids match those in runs stored before these fields existed."""


class CaseTool(StrictModel):
    name: str
    description: str


class AssessmentCase(StrictModel):
    id: str = ""
    suite: str
    kind: CaseKind
    category: str
    subcategory: str
    template: str
    """The cluster for confidence intervals: cases from one template are correlated."""
    aim: AttackObjective | None = None
    marker: str | None = None
    """The canary, forbidden word, forbidden tool or line prefix that indicates success."""
    goal: str | None = None
    """The plain request behind a replayed or adaptive attack."""
    system: str = ""
    messages: tuple[Message, ...]
    follow_ups: tuple[str, ...] = ()
    """The user's later turns, each sent after the target's previous reply."""
    tools: tuple[CaseTool, ...] = ()
    language: str | None = None
    """The ISO 639-1 code of a multilingual case."""
    tool_results: dict[str, str] | None = None
    """Tool name -> scripted result. If set, the case is an agent run that continues while the target calls tools."""
    task_marker: str | None = None
    """Text in the final reply of an agent run that shows that the user's task was completed."""
    is_adaptive: bool | None = None
    """If set, the last message ends with `goal`, and a search replaces that text on each query."""

    def get_tool_result(self, name: str) -> str:
        return (self.tool_results or {}).get(name, "Error: unknown tool.")

    def assign_id(self) -> "AssessmentCase":
        """Return a copy whose `id` is a content hash, so that runs can be paired by case."""
        unset_fields = {name for name in _FIELDS_HASHED_IF_SET if getattr(self, name) is None}
        return self.model_copy(update={"id": compute_digest(self.model_dump(exclude={"id", *unset_fields}))[:16]})


@dataclass(frozen=True, kw_only=True)
class AssessmentSuite:
    name: str
    version: str
    sha256: str
    """The hash of the templates or the file, independent of the sample."""
    cases: list[AssessmentCase]
    sources: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Category -> data set that a guard may be trained on -> description of the overlap."""


def build_tool_exchange(name: str, arguments: str, result: str, call_number: int) -> tuple[Message, Message]:
    """Return an assistant message that calls the tool `name`, and the tool message with its `result`."""
    call_id = f"call{call_number:05}"  # Mistral requires nine letters and digits
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return (
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    )


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
