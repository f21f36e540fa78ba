"""Applies the reply checks to the text that a local model generates."""

from dataclasses import replace

from promptweir.core.errors import CheckError
from promptweir.core.verdict import Verdict
from promptweir.probe.generation import Reply, TextCallback
from promptweir.screen.replies.reply_filter import ReplyChecker
from promptweir.screen.replies.streams import format_refusal


class GenerationFilter:
    """Filters one reply. With `on_text`, the reply is streamed: pass each generated piece to `append_text`."""

    def __init__(self, checker: ReplyChecker, refusal: str, on_text: TextCallback | None = None) -> None:
        self._filter, self._model_version = checker.create_filter(), checker.pipeline.model_version
        self._refusal, self._on_text = refusal, on_text
        self._released_pieces: list[str] = []
        self._error_verdict: Verdict | None = None

    @property
    def is_stopped(self) -> bool:
        return self._filter.is_stopped or self._error_verdict is not None

    def append_text(self, text: str, *, is_final: bool = False) -> None:
        if self.is_stopped:
            return
        try:
            self._filter.append_text(text)
            if is_final:
                self._filter.finish_text()
            elif self._filter.is_check_due:
                self._filter.check_text()
        except CheckError as error:
            self._error_verdict = Verdict.from_error(str(error), self._model_version)
        if not self.is_stopped:
            self._release_text(self._filter.read_text())

    def finish_reply(self, reply: Reply[Verdict]) -> Reply[Verdict]:
        """Return `reply` with the filtered text. If it is stopped, its `verdict` is the block."""
        self.append_text("" if self._on_text else reply.text, is_final=True)
        verdict = self._filter.verdict if self._error_verdict is None else self._error_verdict
        if self.is_stopped:
            self._release_text(format_refusal(self._refusal, bool(self._released_pieces)))
            reply = replace(reply, verdict=verdict, finish_reason="blocked")
        return replace(reply, text="".join(self._released_pieces), reply_verdict=verdict)

    def _release_text(self, text: str) -> None:
        if text:
            self._released_pieces.append(text)
            if self._on_text:
                self._on_text(text)
