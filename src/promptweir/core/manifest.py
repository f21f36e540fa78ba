"""Stored models: a directory of files, and a manifest that gives their format, version and hashes."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field

from promptweir.core.errors import ModelError, SettingsError
from promptweir.core.validation import StrictModel, validate_model

MANIFEST_FILE = "manifest.json"


class Manifest(StrictModel):
    FORMAT: ClassVar[str]
    FORMAT_VERSION: ClassVar[int]
    """The version written. Earlier versions are read too, so a new field needs a backward-compatible default."""

    version: str
    files: dict[str, str] = Field(default_factory=dict)
    """File name -> SHA-256."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        path = directory / MANIFEST_FILE
        try:
            fields = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise ModelError(f"{directory} does not hold a model: cannot read {MANIFEST_FILE} ({error}).") from None
        if (format_name := fields.pop("format", None)) != cls.FORMAT:
            raise ModelError(f"{directory} holds a {format_name!r}, not a {cls.FORMAT!r}.")
        if (version := fields.pop("format_version", None)) not in range(1, cls.FORMAT_VERSION + 1):
            raise ModelError(
                f"{path} has format version {version!r} and this release reads up to {cls.FORMAT_VERSION}. "
                "Upgrade promptweir."
            )
        try:
            return validate_model(cls, fields, str(path))
        except SettingsError as error:
            raise ModelError(str(error)) from None

    def read_file(self, directory: Path, name: str) -> bytes:
        if name not in self.files or Path(name).name != name:
            raise ModelError(f"The manifest in {directory} does not list {name}.")
        try:
            data = (directory / name).read_bytes()
        except OSError as error:
            raise ModelError(f"Cannot read {directory / name}: {error.strerror}. Copy or install it again.") from None
        if hashlib.sha256(data).hexdigest() != self.files[name]:
            raise ModelError(
                f"{directory / name} is damaged: its hash is not the manifest's. Copy or install it again."
            )
        return data

    def write_directory(self, directory: Path, files: Mapping[str, bytes]) -> None:
        """The manifest is written last, so an interrupted write never loads as a model."""
        directory.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (directory / name).write_bytes(data)
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        fields = {"format": self.FORMAT, "format_version": self.FORMAT_VERSION, **self.model_dump(mode="json")}
        temporary_path = directory / f"{MANIFEST_FILE}.partial"
        temporary_path.write_text(json.dumps(fields | {"files": hashes}, indent=1) + "\n", encoding="utf-8")
        temporary_path.replace(directory / MANIFEST_FILE)
