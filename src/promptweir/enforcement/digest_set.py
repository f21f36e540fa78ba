"""A fixed-size set of digests, which processes can share through a memory-mapped file."""

import mmap
from pathlib import Path

_SLOT_COUNT = 2**18
_SLOT_BYTES = 16
_TABLE_BYTES = _SLOT_COUNT * _SLOT_BYTES


class DigestSet:
    """A direct-mapped cache: a digest evicts the one in its slot. It needs no lock, because a torn slot is a miss.

    Without `path`, the set is private to this process.
    """

    def __init__(self, path: Path | None = None) -> None:
        size = _TABLE_BYTES + 1  # the last byte is set once the table has an entry
        if path is None:
            self._memory = mmap.mmap(-1, size)
            return
        with path.open("a+b") as file:
            file.truncate(size)
            self._memory = mmap.mmap(file.fileno(), size)

    @property
    def is_empty(self) -> bool:
        return not self._memory[_TABLE_BYTES]

    def add_digest(self, digest: bytes) -> None:
        self._memory[_get_slot(digest)] = digest[:_SLOT_BYTES]
        self._memory[_TABLE_BYTES] = 1

    def __contains__(self, digest: bytes) -> bool:
        return self._memory[_get_slot(digest)] == digest[:_SLOT_BYTES]


def _get_slot(digest: bytes) -> slice:
    offset = int.from_bytes(digest[-4:]) % _SLOT_COUNT * _SLOT_BYTES
    return slice(offset, offset + _SLOT_BYTES)
