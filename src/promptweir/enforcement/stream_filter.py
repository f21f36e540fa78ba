"""Forward a stream of events, and hold back those that the reply checks have not yet cleared."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from promptweir.enforcement.response_scanner import ResponseScanner
from promptweir.formats.base import StreamTerminator, TextDelta, WireFormat, detect_malformed_event
from promptweir.formats.displayed_text import DisplayedField
from promptweir.formats.json_values import Json, parse_json_object

MAX_REPLY_BYTES = 64 * 2**20
"""The limit on buffered bytes: a whole reply, or one incomplete event plus the events that are held back."""
_KEEP_ALIVE_INTERVAL_S = 0.5

ResultHandler = Callable[[ResponseScanner], str | None]
"""Called once, when the scan ends. Returns the refusal text that ends the reply, or None to deliver the reply."""


class ReplyTooLargeError(Exception):
    """More than `MAX_REPLY_BYTES` would have to be buffered."""


class IncompleteStreamError(Exception):
    """The upstream closed the stream before its terminal event."""


class _BufferedEvent(NamedTuple):
    name: str | None
    data: str
    event: Json | None
    fields: Sequence[DisplayedField]


class StreamFilter:
    """Decodes, scans and re-encodes the events of one stream. With `is_shadow`, none is delayed or rewritten."""

    def __init__(
        self,
        wire_format: WireFormat,
        terminator: StreamTerminator,
        scanner: ResponseScanner | None,
        handle_result: ResultHandler,
        *,
        is_shadow: bool = False,
    ) -> None:
        self._wire_format = wire_format
        self._terminator = terminator
        self._scanner = scanner
        self._handle_result = handle_result
        self._is_shadow = is_shadow
        self._held_events: deque[_BufferedEvent] = deque()
        self._held_chars = 0
        self._is_terminated = self._is_refused = False

    async def filter_chunks(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Raises `ReplyTooLargeError`, `IncompleteStreamError` or `MalformedEventError`."""
        decoder, last_sent_at = self._wire_format.create_stream_decoder(), time.monotonic()
        async for chunk in chunks:
            for name, data in decoder.decode_chunk(chunk):
                if output := await self._filter_event(name, data):
                    yield output
                    last_sent_at = time.monotonic()
                if self._is_refused:
                    return
            if decoder.buffered_bytes + self._held_chars > MAX_REPLY_BYTES:
                raise ReplyTooLargeError
            if time.monotonic() - last_sent_at > _KEEP_ALIVE_INTERVAL_S:  # only comments or held events have arrived
                yield self._wire_format.keep_alive_bytes
                last_sent_at = time.monotonic()
        for name, data in decoder.flush_buffer():
            if parse_json_object(data) or self._wire_format.is_terminal_event(data, None):  # otherwise it is truncated
                yield await self._filter_event(name, data)
        if self._is_refused or self._is_terminated:
            return
        output = await self._check_and_release_events(is_final=True)
        if not (self._is_refused or self._terminator.is_complete):
            raise IncompleteStreamError
        yield output

    async def _filter_event(self, name: str | None, data: str) -> bytes:
        """Return the bytes to send now: none, the events that are cleared, or a refusal."""
        with detect_malformed_event():
            event = parse_json_object(data)
            self._is_terminated |= self._wire_format.is_terminal_event(data, event)
            fields = [*self._wire_format.select_displayed_fields(event)] if event and self._scanner else []
            if self._scanner:
                deltas = [TextDelta(data)] if event is None else self._wire_format.extract_text_deltas(event)
                self._scanner.add_event(deltas, fields)
        self._held_events.append(_BufferedEvent(name, data, event, fields))
        self._held_chars += len(data)
        return await self._check_and_release_events(is_final=self._is_terminated)

    async def _check_and_release_events(self, *, is_final: bool) -> bytes:
        if (scanner := self._scanner) is None:
            return self._release_events(None)
        if scanner.stop_verdict is None and (is_final or (scanner.is_check_due and not self._is_shadow)):
            await asyncio.to_thread(scanner.run_checks, is_final=is_final)
        if is_final or scanner.stop_verdict is not None:
            self._scanner = None
            if (refusal_text := self._handle_result(scanner)) is not None:
                self._is_refused = True
                return self._wire_format.encode_refusal_stream(self._terminator, refusal_text)
        if self._is_shadow:
            return self._release_events(None)
        return b"" if scanner.requires_holdback and not is_final else self._release_events(scanner)

    def _release_events(self, scanner: ResponseScanner | None) -> bytes:
        """Encode the held events that `scanner` has cleared, or all of them unchanged if it is None."""
        output = bytearray()
        while self._held_events and (scanner is None or scanner.is_event_cleared(self._held_events[0].fields)):
            name, data, event, fields = self._held_events.popleft()
            self._held_chars -= len(data)
            if scanner and fields:
                scanner.rewrite_fields(fields)
                data = json.dumps(event) if scanner.has_edits else data
            if event:
                with detect_malformed_event():
                    self._terminator.record_event(event)
            output += self._wire_format.frame_event(data, name)
        return bytes(output)
