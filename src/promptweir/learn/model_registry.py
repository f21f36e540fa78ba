"""A directory of model versions, one of which is current.

A version is written completely under a temporary name, and promoted by atomically replacing one small file. So after a
crash at any point, the current version loads.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from promptweir.core.errors import ModelError
from promptweir.core.settings import Settings
from promptweir.core.settings.review import DEFAULT_DATABASE
from promptweir.screen.models.loader import CURRENT_VERSION_FILE, ScreenModel, resolve_model_directory
from promptweir.screen.models.manifest import ScreenManifest

_METADATA_FILE, _LOCK_FILE, _TEMPORARY_NAME = "version.json", ".lock", ".partial"


class RegistryBusyError(ModelError):
    """Another process holds the registry's lock."""


@dataclass(frozen=True, slots=True)
class ModelVersion:
    number: int
    parent: int | None
    """The version that was current when this one was created."""
    created: str
    note: str
    model_version: str


class ModelRegistry:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._versions_directory = directory / "versions"

    @property
    def exists(self) -> bool:
        return (self.directory / CURRENT_VERSION_FILE).exists()

    @property
    def current_number(self) -> int:
        if not self.exists:
            raise ModelError(f"{self.directory} has no versions. `promptweir learn` and `calibrate` create them.")
        return int(resolve_model_directory(self.directory).name)

    def get_version_directory(self, number: int) -> Path:
        return self._versions_directory / str(number)

    def list_versions(self) -> list[ModelVersion]:
        return [*map(self._read_version, self._list_numbers())]

    @property
    def is_usable(self) -> bool:
        """Whether the directory is missing, empty or already a registry."""
        if not self.directory.exists() or self.exists or (self.directory / _LOCK_FILE).exists():
            return True
        return self.directory.is_dir() and all(path.name == "lost+found" for path in self.directory.iterdir())

    def validate_directory(self) -> None:
        if not self.is_usable:
            raise ModelError(f"{self.directory} already contains other files. Choose a new or empty directory.")

    @contextmanager
    def acquire_lock(self, timeout_s: float = 60) -> Iterator[None]:
        """Hold this lock while adding or promoting a version, and while reading the state that it derives from."""
        self.validate_directory()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / _LOCK_FILE, timeout=timeout_s):
                yield
        except Timeout:
            raise RegistryBusyError(
                f"Another process is changing {self.directory}. Try again when it has finished."
            ) from None
        except OSError as error:
            raise ModelError(f"Cannot write to {self.directory}: {error.strerror or error}.") from None

    def add_initial_version(self, model: ScreenModel) -> None:
        """Store `model` as version 0 of an empty registry, so that the first change can be rolled back."""
        if not self.exists:
            self.promote_version(self.add_version(model.manifest, model.read_all_files(), "The starting model").number)

    def add_version(self, manifest: ScreenManifest, files: Mapping[str, bytes], note: str) -> ModelVersion:
        """Store a version without promoting it."""
        number, parent = max(self._list_numbers(), default=-1) + 1, self.current_number if self.exists else None
        temporary_path = self._versions_directory / _TEMPORARY_NAME
        shutil.rmtree(temporary_path, ignore_errors=True)
        manifest.write_directory(temporary_path, files)
        created = datetime.now(UTC).isoformat(timespec="seconds")
        fields = {"format_version": 1, "parent": parent, "created": created, "note": note}
        (temporary_path / _METADATA_FILE).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")
        if parent is not None:
            _link_unchanged_files(temporary_path, self.get_version_directory(parent), files)
        for path in (*temporary_path.iterdir(), temporary_path):
            _flush_path(path)
        temporary_path.rename(self.get_version_directory(number))
        _flush_path(self._versions_directory)
        return self._read_version(number)

    def promote_version(self, number: int) -> ModelVersion:
        if number not in self._list_numbers():
            raise ModelError(f"{self.directory} has no version {number}. `promptweir versions list` shows them.")
        ScreenModel(self.get_version_directory(number))  # raises ModelError if a file is missing or damaged
        temporary_path = self.directory / _TEMPORARY_NAME
        temporary_path.write_text(json.dumps({"format_version": 1, "number": number}) + "\n", encoding="utf-8")
        _flush_path(temporary_path)
        temporary_path.replace(self.directory / CURRENT_VERSION_FILE)
        _flush_path(self.directory)
        return self._read_version(number)

    def roll_back_current_version(self, to: int | None = None) -> ModelVersion:
        """Promote version `to`, or by default the parent of the current version."""
        if not self.exists:
            raise ModelError(f"{self.directory} has no versions to roll back to.")
        with self.acquire_lock():
            if to is None and (to := self._read_version(self.current_number).parent) is None:
                raise ModelError("The starting model is already in use, and has no parent version.")
            return self.promote_version(to)

    def _list_numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self._versions_directory.glob("*") if path.name.isdecimal())

    def _read_version(self, number: int) -> ModelVersion:
        directory = self.get_version_directory(number)
        try:
            fields = json.loads((directory / _METADATA_FILE).read_bytes())
            metadata = fields["parent"], fields["created"], fields["note"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ModelError(f"Cannot read {directory / _METADATA_FILE} ({error}).") from None
        return ModelVersion(number, *metadata, ScreenManifest.from_directory(directory).version)


def find_registry(settings: Settings) -> ModelRegistry | None:
    """Return the registry that `settings` use or can create, or None if there is none.

    With review enabled, it need not exist yet. If `model` is unset, it is next to the SQLite review database.
    """
    if settings.model and ModelRegistry(settings.model).exists:
        return ModelRegistry(settings.model)
    if not settings.review.enabled or settings.profile != "default":
        return None
    if settings.model:
        return ModelRegistry(settings.model) if ModelRegistry(settings.model).is_usable else None
    if "://" in (database := settings.review.database or DEFAULT_DATABASE):
        return None
    database_path = Path(database).expanduser().absolute()
    return ModelRegistry(database_path.with_name(f"{database_path.stem}-models"))


def create_derived_manifest(manifest: ScreenManifest, files: Mapping[str, bytes], kind: str) -> ScreenManifest:
    """Return `manifest` with a version derived from its thresholds and `files`, such as 1.0.0+learned.3f9a61c2."""
    digest = hashlib.sha256(manifest.model_dump_json(include={"lines"}).encode())
    for name in sorted(files):
        digest.update(files[name])
    version = f"{manifest.version.partition('+')[0]}+{kind}.{digest.hexdigest()[:8]}"
    return manifest.model_copy(update={"version": version})


def _link_unchanged_files(new_directory: Path, old_directory: Path, files: Mapping[str, bytes]) -> None:
    """Replace files that equal those in `old_directory` with hard links, if the file system supports them."""
    for name, data in files.items():
        with suppress(OSError):
            if (old_directory / name).read_bytes() == data:
                os.link(old_directory / name, new_directory / _TEMPORARY_NAME)
                (new_directory / _TEMPORARY_NAME).replace(new_directory / name)


def _flush_path(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a directory
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
