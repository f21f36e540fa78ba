"""Settings, from one TOML file and the environment. An unknown key is an error."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, cast

from pydantic import Field, PositiveInt, SecretStr, model_validator

from promptweir.core.messages import Role
from promptweir.core.policy import ActionThresholds
from promptweir.core.settings.policy import SERVE_OVERRIDE_FIELDS, NamedPolicySettings, PolicyName, PolicySettings
from promptweir.core.settings.review import ReviewSettings
from promptweir.core.settings.serve import ServeSettings
from promptweir.core.validation import CommaSeparatedTuple, StrictModel, read_toml, validate_model
from promptweir.core.verdict import DEFAULT_POLICY_NAME, THREATS, Threat

ENVIRONMENT_PREFIX = "PROMPTWEIR_"
# Kubernetes sets these in every pod of a namespace that has a Service named promptweir.
_KUBERNETES_VARIABLE = re.compile(r"(?<!_)_(SERVICE_(HOST|PORT)|PORT(_\d+_|$))")


class ClassifierSettings(StrictModel):
    model: str
    labels: CommaSeparatedTuple[str] = Field(min_length=1)
    threat: Threat
    threshold: float = Field(default=0.5, gt=0, lt=1)
    roles: CommaSeparatedTuple[Role] = ("user",)


class Settings(PolicySettings):
    PATH_FIELDS = ("model", "weights", "signatures")

    profile: Literal["default", "published"] = "default"
    model: Path | None = None
    max_chars: PositiveInt = 5_000_000
    max_windows: PositiveInt | None = None
    joined_turns: int = Field(default=4, ge=0)
    cache_size: int = Field(default=131_072, ge=0)
    threads: PositiveInt | None = None
    signatures: CommaSeparatedTuple[Path] = ()
    disabled_signatures: CommaSeparatedTuple[str] = ()
    weights: Path | None = None
    classifiers: tuple[ClassifierSettings, ...] = ()
    policies: dict[PolicyName, NamedPolicySettings] = Field(default_factory=dict)
    serve: ServeSettings = Field(default_factory=ServeSettings)
    review: ReviewSettings = Field(default_factory=ReviewSettings)

    @model_validator(mode="after")
    def _validate_policies(self) -> Self:
        if DEFAULT_POLICY_NAME in self.policies:
            raise ValueError(f"policies.{DEFAULT_POLICY_NAME} is reserved: it names the top-level settings")
        name_by_key: dict[SecretStr, str] = {}
        for key, name in self.list_api_keys():
            if name_by_key.setdefault(key, name) != name:
                raise ValueError(f"the policies {name_by_key[key]} and {name} have the same api_key")
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, **overrides: Any) -> Self:
        """In ascending precedence: `path` (default `$PROMPTWEIR_CONFIG`), the environment, non-None `overrides`."""
        path = path or os.environ.get(ENVIRONMENT_PREFIX + "CONFIG")
        values = _resolve_paths(cls, read_toml(Path(path)), Path(path).parent) if path else {}
        return validate_model(cls, _merge_dicts(values, _read_environment()), "settings").apply_overrides(**overrides)

    def apply_overrides(self, **overrides: Any) -> Self:
        set_overrides = {key: value for key, value in overrides.items() if value is not None}
        return (
            validate_model(type(self), _merge_dicts(self.model_dump(exclude_unset=True), set_overrides), "settings")
            if set_overrides
            else self
        )

    def list_api_keys(self) -> list[tuple[SecretStr, str]]:
        """Return each key that the service accepts, with the name of its policy."""
        tables: dict[str, ServeSettings | NamedPolicySettings] = {DEFAULT_POLICY_NAME: self.serve, **self.policies}
        return [(key, name) for name, table in tables.items() for key in table.api_key]

    def resolve_policy(self, name: str) -> Self:
        """Return the settings of the policy `name`: these settings, overridden by `policies[name]`.

        Tables are merged, the policy's `allowlist` extends the top-level one, and every other value is replaced.
        """
        if name == DEFAULT_POLICY_NAME:
            return self
        policy = self.policies[name]
        overrides = policy.model_dump(exclude_unset=True, exclude={"api_key", *SERVE_OVERRIDE_FIELDS})
        overrides["serve"] = policy.model_dump(exclude_none=True, include={*SERVE_OVERRIDE_FIELDS})
        overrides["allowlist"] = self.allowlist + policy.allowlist
        return self.apply_overrides(**overrides)

    def get_thresholds(self, role: Role) -> dict[Threat, ActionThresholds]:
        """Return the thresholds of each threat that is enabled for `role`.

        By default only "user" text is scored for harm and toxicity: a document about a crime is not a request.
        """
        classifier_threats = {classifier.threat for classifier in self.classifiers if role in classifier.roles}
        thresholds = {}
        for threat in THREATS:
            threat_settings = self.roles.get(role, {}).get(threat)
            is_default_enabled = role == "user" or threat == "attack" or threat in classifier_threats
            if (
                is_default_enabled
                if threat_settings is None or threat_settings.enabled is None
                else threat_settings.enabled
            ):
                thresholds[threat] = (
                    ActionThresholds(review_at=threat_settings.review_at, block_at=threat_settings.block_at)
                    if threat_settings
                    else ActionThresholds()
                )
        return thresholds


def _resolve_paths(model_class: type[StrictModel], values: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Resolve the relative paths in `values` against `base_directory`, where the settings file is."""

    def resolve_path(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_path(item) for item in value]
        return (
            str(base_directory / Path(value).expanduser()) if isinstance(value, str) and "://" not in value else value
        )

    resolved_values = values | {key: resolve_path(values[key]) for key in model_class.PATH_FIELDS if key in values}
    for key, field in model_class.model_fields.items():
        if isinstance(values.get(key), dict) and hasattr(field.annotation, "PATH_FIELDS"):
            resolved_values[key] = _resolve_paths(
                cast("type[StrictModel]", field.annotation), values[key], base_directory
            )
    return resolved_values


def _read_environment() -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in os.environ.items():
        if (
            name.startswith(ENVIRONMENT_PREFIX)
            and name != ENVIRONMENT_PREFIX + "CONFIG"
            and not _KUBERNETES_VARIABLE.search(name)
        ):
            value: Any = text
            for key in reversed(name.removeprefix(ENVIRONMENT_PREFIX).lower().split("__")):
                value = {key: value}
            values = _merge_dicts(values, value)
    return values


def _merge_dicts(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    nested_keys = {
        key for key, value in overrides.items() if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return {**base, **overrides, **{key: _merge_dicts(base[key], overrides[key]) for key in nested_keys}}
