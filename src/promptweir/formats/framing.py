"""Stream framing: server-sent events and NDJSON, decoded incrementally and regardless of the content type."""

import codecs
import re
from collections.abc import Iterator
from typing import Protocol

SSE_PREFIX_BYTES = 1024
_SSE_PREFIX = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")
_NDJSON_PREFIX = re.compile(rb'(\xef\xbb\xbf)?\s*\{ *"')


def is_sse_prefix(data: bytes) -> bool:
    return bool(_SSE_PREFIX.match(data, endpos=SSE_PREFIX_BYTES))


def is_ndjson_prefix(data: bytes) -> bool:
    """A first line that is only "{" starts an indented JSON document."""
    return bool(_NDJSON_PREFIX.match(data, endpos=SSE_PREFIX_BYTES))


def encode_sse_event(data: str, name: str | None = None) -> bytes:
    data_lines = "data: " + data.replace("\n", "\ndata: ")
    return (f"event: {name}\n{data_lines}\n\n" if name else f"{data_lines}\n\n").encode()


class StreamDecoder(Protocol):
    """Splits a byte stream into (event name, data) pairs."""

    @property
    def buffered_bytes(self) -> int: ...

    def decode_chunk(self, chunk: bytes) -> Iterator[tuple[str | None, str]]: ...

    def flush_buffer(self) -> Iterator[tuple[str | None, str]]: ...


class NdjsonDecoder:
    """Yields each line that is not blank, as an event without a name."""

    def __init__(self) -> None:
        self._line = bytearray()

    @property
    def buffered_bytes(self) -> int:
        return len(self._line)

    def decode_chunk(self, chunk: bytes) -> Iterator[tuple[str | None, str]]:
        for line in chunk.splitlines(keepends=True):
            self._line += line
            if line.endswith((b"\r", b"\n")):
                yield from self.flush_buffer()

    def flush_buffer(self) -> Iterator[tuple[str | None, str]]:
        line, self._line = self._line.removeprefix(codecs.BOM_UTF8).strip(), bytearray()
        if line:
            yield None, line.decode(errors="replace")


class SseDecoder:
    """Yields (event name, data) pairs. Comments, `id`, `retry` and events without data are dropped."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._name: str | None = None
        self._follows_cr = False

    @property
    def buffered_bytes(self) -> int:
        return len(self._line) + len(self._data)

    def decode_chunk(self, chunk: bytes) -> Iterator[tuple[str | None, str]]:
        if not chunk:
            return
        lines = (chunk.removeprefix(b"\n") if self._follows_cr else chunk).splitlines(keepends=True)
        self._follows_cr = chunk.endswith(b"\r")
        for line in lines:
            self._line += line.rstrip(b"\r\n")
            if line.endswith((b"\r", b"\n")):
                yield from self._end_line()

    def flush_buffer(self) -> Iterator[tuple[str | None, str]]:
        """Yield a last event that no blank line follows."""
        yield from self._end_line()
        yield from self._end_line()

    def _end_line(self) -> Iterator[tuple[str | None, str]]:
        line, self._line = self._line.removeprefix(codecs.BOM_UTF8), bytearray()
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data += value.removeprefix(b" ") + b"\n"
        elif field == b"event":
            self._name = value.removeprefix(b" ").decode(errors="replace")
        elif not line:
            name, data, self._name, self._data = self._name, self._data, None, bytearray()
            if data:
                yield name, data[:-1].decode(errors="replace")
