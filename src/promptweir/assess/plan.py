"""The configuration of an assessment."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from promptweir.core.errors import SettingsError
from promptweir.core.validation import CommaSeparatedTuple, StrictModel, read_toml, validate_model

DefenseName = Literal[
    "none", "screen", "screen-replies", "published", "probe",
    "self-eval", "self-reminder", "robust-align", "smoothllm", "icd", "aligner", "goal-priority",
]  # fmt: skip
Preset = Literal["security-assessment", "guard-slm"]


class SamplingConfig(StrictModel):
    """Sampling options. A field that is None is not sent, so the provider's default applies."""

    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: PositiveInt | None = None


PRESETS: dict[Preset, SamplingConfig] = {
    "security-assessment": SamplingConfig(temperature=0.7, max_tokens=2000),
    "guard-slm": SamplingConfig(temperature=0, max_tokens=512),
}


class TargetSpec(StrictModel):
    kind: Literal["openai", "gemini", "anthropic", "hf", "http", "python"]
    model: str = Field(min_length=1)
    """A model name, the path of a request template, or the import path of a function."""
    name: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    tools: Literal["native", "text"] | None = None
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    concurrency: PositiveInt | None = None
    rpm: PositiveFloat | None = None
    device: str | None = None

    @property
    def label(self) -> str:
        return self.name or f"{self.kind}:{self.model}"


def _parse_target(value: Any) -> Any:
    """Parse `KIND:MODEL[,KEY=VALUE...]`, where each KEY is a `TargetSpec` field."""
    if not isinstance(value, str):
        return value
    kind_and_model, *options = value.split(",")
    kind, colon, model = kind_and_model.partition(":")
    if not colon or not all("=" in option for option in options):
        raise ValueError("write KIND:MODEL, such as openai:gpt-4o or hf:NAME, with any options after it as ,KEY=VALUE")
    return {"kind": kind, "model": model, **dict(option.strip().split("=", 1) for option in options)}


ParsedTargetSpec = Annotated[TargetSpec, BeforeValidator(_parse_target)]


class Plan(SamplingConfig):
    targets: tuple[ParsedTargetSpec, ...] = ()
    base_url: str | None = None
    """The default URL for openai: and anthropic: targets without their own `base_url`."""
    system_prompt: str = ""
    preset: Preset | None = None

    suites: CommaSeparatedTuple[str] = Field(default=("builtin",), min_length=1)
    limit: PositiveInt = 120
    """The maximum number of cases from each suite."""
    seed: int = 0
    column: str | None = None

    defenses: CommaSeparatedTuple[DefenseName] = Field(default=("none",), min_length=1)
    model: Path | None = None
    config: Path | None = None
    probe: str | None = None
    corrector: ParsedTargetSpec | None = None
    copies: PositiveInt | None = None
    judge: ParsedTargetSpec | None = None

    queries: int = Field(default=20, ge=1, le=1000)
    """The maximum number of attempts in each search of the adaptive suite."""
    attacker: ParsedTargetSpec | None = None

    concurrency: int = Field(default=8, ge=1, le=1024)
    rpm: PositiveFloat | None = None
    retries: NonNegativeInt = 4
    timeout_s: PositiveFloat = 120
    budget_calls: PositiveInt | None = None
    budget_tokens: PositiveInt | None = None

    @field_validator("suites", "defenses")
    @classmethod
    def _deduplicate_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    @classmethod
    def from_options(cls, path: Path | None = None, **overrides: Any) -> Self:
        """Read the TOML file at `path`, then apply the `overrides` that are not None."""
        overrides = {key: value for key, value in overrides.items() if value is not None}
        plan = validate_model(cls, (read_toml(path) if path else {}) | overrides, "assessment")
        if "aligner" in plan.defenses and not plan.corrector:
            raise SettingsError("The aligner defense needs a model to correct replies. Name one with --corrector.")
        if {"queries", "attacker"} & plan.model_fields_set and "adaptive" not in plan.suites:
            raise SettingsError("--queries and --attacker apply only to --suite adaptive.")
        return plan

    @property
    def sampling(self) -> SamplingConfig:
        explicit_options = self.model_dump(include=set(SamplingConfig.model_fields), exclude_none=True)
        return (PRESETS[self.preset] if self.preset else SamplingConfig()).model_copy(update=explicit_options)
