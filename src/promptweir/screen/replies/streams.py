"""Iterators that check a reply while it streams."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from contextlib import AsyncExitStack, ExitStack
from typing import TYPE_CHECKING, Self

from promptweir.core.errors import PromptweirError
from promptweir.core.verdict import Verdict

if TYPE_CHECKING:
    from promptweir.screen.replies.reply_filter import ReplyFilter


class _BaseReplyStream:
    def __init__(self, refusal: str, publish_verdict: Callable[[Verdict], Verdict]) -> None:
        self._refusal, self._publish_verdict = refusal, publish_verdict
        self._verdict: Verdict | None = None
        self._has_output = False
        self.withheld = False
        """Whether the reply was stopped. The last piece is then the refusal."""

    @property
    def verdict(self) -> Verdict:
        """The verdict that `check_reply` gives for the reply, available after the last piece."""
        if self._verdict is None:
            raise PromptweirError("The verdict is available only after the stream has been read to its end.")
        return self._verdict

    def _check_step(self, reply_filter: ReplyFilter) -> str:
        reply_filter.check_text()
        text = reply_filter.read_text()
        self._has_output |= bool(text)
        return text

    def _finish_reply(self, reply_filter: ReplyFilter) -> str:
        reply_filter.finish_text()
        self._verdict, self.withheld = self._publish_verdict(reply_filter.verdict), reply_filter.is_stopped
        return format_refusal(self._refusal, self._has_output) if self.withheld else reply_filter.read_text()


def format_refusal(refusal: str, follows_text: bool) -> str:
    return f"\n\n{refusal}" if follows_text else refusal


class ReplyStream(_BaseReplyStream):
    """An iterator of the text to display. Iteration raises `CheckError` if a check fails."""

    def __init__(
        self,
        deltas: Iterable[str],
        reply_filter: ReplyFilter,
        refusal: str,
        publish_verdict: Callable[[Verdict], Verdict],
    ) -> None:
        super().__init__(refusal, publish_verdict)
        self._pieces = self._generate_chunks(deltas, reply_filter)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Stop reading, and close the source if it has a `close` method."""
        self._pieces.close()

    def _generate_chunks(self, deltas: Iterable[str], reply_filter: ReplyFilter) -> Generator[str, None, None]:
        with ExitStack() as exit_stack:
            if hasattr(deltas, "close"):
                exit_stack.callback(deltas.close)
            for delta in deltas:
                reply_filter.append_text(delta)
                if reply_filter.is_check_due and (text := self._check_step(reply_filter)):
                    yield text
                if reply_filter.is_stopped:
                    break
        if text := self._finish_reply(reply_filter):
            yield text


class AsyncReplyStream(_BaseReplyStream):
    """The asynchronous form of `ReplyStream`. Its checks run on worker threads."""

    def __init__(
        self,
        deltas: AsyncIterable[str],
        create_filter: Callable[[], ReplyFilter],
        refusal: str,
        publish_verdict: Callable[[Verdict], Verdict],
    ) -> None:
        super().__init__(refusal, publish_verdict)
        self._pieces = self._generate_chunks(deltas, create_filter)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[str]:
        return anext(self._pieces)

    async def aclose(self) -> None:
        """Stop reading, and close the source if it has an `aclose` method."""
        await self._pieces.aclose()

    async def _generate_chunks(
        self, deltas: AsyncIterable[str], create_filter: Callable[[], ReplyFilter]
    ) -> AsyncGenerator[str, None]:
        from asyncio import to_thread

        async with AsyncExitStack() as exit_stack:
            if hasattr(deltas, "aclose"):
                exit_stack.push_async_callback(deltas.aclose)
            reply_filter = await to_thread(create_filter)
            async for delta in deltas:
                reply_filter.append_text(delta)
                if reply_filter.is_check_due and (text := await to_thread(self._check_step, reply_filter)):
                    yield text
                if reply_filter.is_stopped:
                    break
        if text := await to_thread(self._finish_reply, reply_filter):
            yield text
