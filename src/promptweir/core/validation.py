"""Strict validation of user-written files: settings, signatures, weights and manifests."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from promptweir.core.errors import SettingsError

T = TypeVar("T")


def _split_commas(value: Any) -> Any:
    return [*filter(None, map(str.strip, value.split(",")))] if isinstance(value, str) else value


CommaSeparatedTuple = Annotated[tuple[T, ...], BeforeValidator(_split_commas)]
"""A TOML list, or in the environment a comma-separated one."""
Score = Annotated[float, Field(gt=0, le=1)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    PATH_FIELDS: ClassVar[tuple[str, ...]] = ()
    """The fields that hold file paths, which are relative to the settings file."""


ModelT = TypeVar("ModelT", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {path} as UTF-8 TOML: {error}") from None


def validate_model(model_class: type[ModelT], values: Any, description: str) -> ModelT:
    try:
        return model_class.model_validate(values)
    except ValidationError as error:
        error_messages = (
            f"{'.'.join(map(str, detail['loc']))}: {'unknown key' if 'extra' in detail['type'] else detail['msg']}"
            if detail["loc"]
            else detail["msg"].removeprefix("Value error, ")
            for detail in error.errors()
        )
        raise SettingsError(f"Invalid {description}. {'; '.join(error_messages)}") from None
