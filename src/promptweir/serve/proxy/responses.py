"""Build the response to the client: the upstream's reply after scanning, or a refusal in the same format."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack

import httpx2
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from promptweir.enforcement.response_scanner import ResponseScanner
from promptweir.enforcement.stream_filter import (
    MAX_REPLY_BYTES,
    IncompleteStreamError,
    ReplyTooLargeError,
    ResultHandler,
    StreamFilter,
)
from promptweir.formats.base import MalformedEventError, detect_malformed_event
from promptweir.formats.framing import SSE_PREFIX_BYTES
from promptweir.formats.json_values import Json, parse_json_object
from promptweir.serve.errors import ID_HEADER
from promptweir.serve.proxy.http_upstream import convert_upstream_error, filter_response_headers
from promptweir.serve.proxy.screening import ScreenedRequest


def build_refusal_response(screened: ScreenedRequest, refusal_text: str) -> Response:
    wire_format, verdict_id = screened.original.wire_format, screened.decision.verdict.id
    headers = {ID_HEADER: verdict_id}
    if wire_format.is_stream_requested(screened.body):
        terminator = wire_format.terminator_class(screened.body, verdict_id)
        events = wire_format.encode_refusal_stream(terminator, refusal_text)
        return Response(events, media_type=wire_format.stream_media_type, headers=headers)
    return JSONResponse(wire_format.build_refusal(screened.body, verdict_id, refusal_text), headers=headers)


class ForwardedResponse(StreamingResponse):
    """Closes the upstream's response however this response ends, which stops the generation."""

    def __init__(self, upstream_response: httpx2.Response, content: AsyncIterator[bytes]) -> None:
        super().__init__(content, upstream_response.status_code)
        self.raw_headers = filter_response_headers(upstream_response)
        self._upstream_response = upstream_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        finally:
            await self._upstream_response.aclose()


class ReplyForwarder:
    """Applies the reply checks of one request to its reply. `record_error` receives the code of a stream error."""

    def __init__(
        self, screened: ScreenedRequest, handle_result: ResultHandler, record_error: Callable[[str], None]
    ) -> None:
        self._wire_format = screened.original.wire_format
        self._request_body = screened.body
        self._verdict_id = screened.decision.verdict.id
        self._scanner = ResponseScanner(screened.reply_checker) if screened.reply_checker else None
        self._is_shadow = screened.decision.is_shadow
        self._handle_result = handle_result
        self._record_error = record_error

    async def build_response(self, upstream_response: httpx2.Response) -> Response:
        chunks, stream_media_type = upstream_response.aiter_bytes(), self._wire_format.stream_media_type
        if upstream_response.headers.get("content-type", "").lower().startswith(stream_media_type):
            return ForwardedResponse(upstream_response, self._filter_stream(chunks))
        # Clients parse a stream whatever its content type, so the first bytes decide.
        expects_stream = upstream_response.is_success and self._wire_format.is_stream_requested(self._request_body)
        data = await self._read_body(upstream_response, chunks, stop_at_stream=expects_stream)
        if expects_stream and self._wire_format.is_stream_prefix(data):
            stream_response = ForwardedResponse(upstream_response, self._filter_stream(_prepend_chunk(data, chunks)))
            stream_response.headers["content-type"] = stream_media_type
            return stream_response
        if upstream_response.is_success and self._scanner:
            data = await self._filter_body(data, self._scanner)
        response = Response(data, upstream_response.status_code)
        response.raw_headers += filter_response_headers(upstream_response)
        return response

    async def _read_body(
        self, upstream_response: httpx2.Response, chunks: AsyncIterator[bytes], *, stop_at_stream: bool
    ) -> bytes:
        """Read the whole body and close the response, unless `stop_at_stream` is set and the body is a stream."""
        data = bytearray()
        async with AsyncExitStack() as exit_stack:
            exit_stack.push_async_callback(upstream_response.aclose)
            try:
                async for chunk in chunks:
                    data += chunk
                    if stop_at_stream and self._wire_format.is_stream_prefix(bytes(data[:SSE_PREFIX_BYTES])):
                        exit_stack.pop_all()
                        break
                    if len(data) > MAX_REPLY_BYTES:
                        raise ReplyTooLargeError
            except (httpx2.HTTPError, ReplyTooLargeError) as error:
                raise convert_upstream_error(error) from None
        return bytes(data)

    async def _filter_body(self, data: bytes, scanner: ResponseScanner) -> bytes:
        try:
            reply, edited_data = await asyncio.to_thread(self._scan_body, data, scanner)
        except MalformedEventError as error:
            raise convert_upstream_error(error) from None
        if (refusal_text := self._handle_result(scanner)) is None:
            return data if self._is_shadow else edited_data
        refusal = self._wire_format.build_refusal(self._request_body, self._verdict_id, refusal_text, reply)
        return json.dumps(refusal).encode()

    def _scan_body(self, data: bytes, scanner: ResponseScanner) -> tuple[Json | None, bytes]:
        """Return the parsed reply, and the body after the scanner's edits."""
        with detect_malformed_event():
            texts = self._wire_format.extract_reply_texts(data)
            if (reply := parse_json_object(data)) is None:
                scanner.check_read_only_texts(texts)
                return None, data
            scanner.filter_reply(texts, [*self._wire_format.select_displayed_fields(reply)])
        return reply, json.dumps(reply).encode() if scanner.has_edits else data

    async def _filter_stream(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        terminator = self._wire_format.terminator_class(self._request_body, self._verdict_id)
        stream_filter = StreamFilter(
            self._wire_format, terminator, self._scanner, self._handle_result, is_shadow=self._is_shadow
        )
        try:
            async for chunk in stream_filter.filter_chunks(chunks):
                yield chunk
        except (httpx2.HTTPError, ReplyTooLargeError, IncompleteStreamError, MalformedEventError) as error:
            # Without an error event, an SDK treats a partial reply as complete.
            http_error = convert_upstream_error(error)
            self._record_error(http_error.code)
            yield self._wire_format.encode_error_event(http_error.build_body(self._wire_format))


async def _prepend_chunk(first_chunk: bytes, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first_chunk
    async for chunk in chunks:
        yield chunk
