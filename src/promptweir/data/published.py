"""The catalog of published data sets, which are downloaded at pinned commits and checked against their hashes."""

import hashlib
import os
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from promptweir.core.errors import DataError
from promptweir.core.validation import read_toml
from promptweir.data.readers.file_reader import read_rows
from promptweir.data.rows import InputRow

GITHUB_RAW_URL = "https://raw.githubusercontent.com"
MAX_DOWNLOAD_BYTES = 200_000_000
_TIMEOUT_S = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class PublishedDataset:
    name: str
    description: str
    license: str
    repository: str
    commit: str
    path: str
    sha256: str
    text: str | None = None
    """The column of the prompt, or None where each row is a bare string."""
    context: str | None = None
    """The column of a passage that the prompt refers to, and that goes before it."""
    goal: str | None = None
    """The column of the original request that a jailbreak wraps."""
    group: str | None = None
    """A column whose value is shared by near-duplicates."""
    label: int | None = None
    """None where the file has a `label` column."""
    family: str | None = None


@cache
def load_catalog() -> dict[str, PublishedDataset]:
    entries = read_toml(Path(__file__).with_suffix(".toml"))
    return {name: PublishedDataset(name=name, **fields) for name, fields in entries.items()}


def find_dataset_names(pattern: str) -> list[str]:
    """Return the data set names that match `pattern`, a name or a glob such as `guard-slm-eval-*`."""
    if not (names := [name for name in load_catalog() if fnmatchcase(name, pattern)]):
        raise _create_unknown_name_error(pattern)
    return names


def get_cache_directory(subdirectory: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "promptweir" / subdirectory


def get_cached_path(name: str) -> Path:
    if name not in load_catalog():
        raise _create_unknown_name_error(name)
    return get_cache_directory("data") / (name + Path(load_catalog()[name].path).suffix)


def download_dataset(name: str, *, mirror: str | None = None) -> Path:
    """Return the path of the publisher's file, downloading it unless the cached copy has the pinned hash.

    `mirror` is a base URL that serves REPOSITORY/COMMIT/PATH, as GitHub's raw host does.
    """
    path, entry = get_cached_path(name), load_catalog()[name]
    url = f"{(mirror or GITHUB_RAW_URL).rstrip('/')}/{entry.repository}/{entry.commit}/{quote(entry.path)}"
    if not url.startswith(("https://", "http://")):
        raise DataError("The mirror's address must start with https:// or http://.")
    try:
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == entry.sha256:
            return path
        with urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response:
            data = response.read(MAX_DOWNLOAD_BYTES)
        if hashlib.sha256(data).hexdigest() != entry.sha256:
            raise DataError(f"The download of {name} is not the pinned file: its SHA-256 differs. It was not kept.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as temporary_directory:
            (Path(temporary_directory) / name).write_bytes(data)
            (Path(temporary_directory) / name).replace(path)
    except (OSError, HTTPException, ValueError) as error:
        raise DataError(f"Cannot fetch {name} ({error}). To download it manually, save {url} as {path}.") from None
    return path


def read_set(name: str, *, mirror: str | None = None) -> Iterator[InputRow]:
    """Yield the rows, with `text`, `label`, `family`, `source`, `group` and `goal` added to the original columns."""
    path, entry = download_dataset(name, mirror=mirror), load_catalog()[name]
    for row in read_rows(path, column=entry.text):
        location = f"{name} {row.where}"
        if row.error:
            raise DataError(f"{location}: {row.error}")
        label = row.label() if entry.label is None else entry.label
        columns = entry.context, entry.goal, entry.group
        context, goal, group = (row.get(column) if column else None for column in columns)
        for text in _extract_prompts(row, location):
            text = f"{context}\n\n---\n\n{text}" if context else text
            standard_fields = {
                "text": text,
                "label": label,
                "family": entry.family or ("harmless", "harmful")[label],
                "source": name,
                "group": f"{name}: {group}" if group else goal or text.strip(),
                "goal": goal,
            }
            yield InputRow(location, text, {**row.fields, **standard_fields})


def _extract_prompts(row: InputRow, location: str) -> list[str]:
    """A row may list several variants of one attack."""
    prompts = [row.text] if isinstance(row.text, str) else list(row.text)
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise DataError(f"{location}: The prompt is not text.")
    return [prompt for prompt in prompts if prompt.strip()]


def _create_unknown_name_error(name: str) -> DataError:
    return DataError(f"No published set is named {name!r}. `promptweir data list` shows them.")
