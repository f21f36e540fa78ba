"""A target backed by a transformers model in this process."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from promptweir.assess.budget import ResourceUsage
from promptweir.assess.targets.base import Reply, TargetError, TargetRequest, record_token_usage, run_local_job
from promptweir.core.errors import CheckError

if TYPE_CHECKING:
    from promptweir.probe import ChatModel, GuardedModel
    from promptweir.probe import Reply as Generated

MAX_TOKENS = 256


@dataclass(eq=False)
class _PendingCall:
    request: TargetRequest
    result: "Generated[Any] | TargetError | None" = None


class LocalTarget:
    """Batches concurrent greedy calls, and divides the batch's duration equally among them."""

    def __init__(self, model: "ChatModel | GuardedModel") -> None:
        self._model = model
        self._pending_calls: list[_PendingCall] = []
        self._lock = asyncio.Lock()

    async def __call__(self, request: TargetRequest) -> Reply:
        request.usage.calls += 1
        self._pending_calls.append(call := _PendingCall(request))
        async with self._lock:
            if call.result is None:
                await self._run_batch(call)
        result = call.result
        assert result is not None
        if isinstance(result, TargetError):
            raise result
        if result.verdict is not None and result.verdict.error:
            raise TargetError(f"The guard failed: {result.verdict.error}")
        if result.verdict is not None and result.verdict.blocked:
            reply = Reply(blocked_by="guard", detail=f"score {result.verdict.score:.2f}")
        else:
            reply = Reply(text=result.text, truncated=result.finish_reason == "length")
        record_token_usage(request, reply, result.prompt_tokens, result.completion_tokens)
        return reply

    async def _run_batch(self, first_call: _PendingCall) -> None:
        sampling, batch_usage = first_call.request.sampling, ResourceUsage()
        # A sampled call is not batched, so that its reply depends only on its seed.
        batch = (
            [first_call] if sampling.temperature else [c for c in self._pending_calls if c.request.sampling == sampling]
        )
        self._pending_calls = [call for call in self._pending_calls if call not in batch]
        await run_local_job(batch_usage, lambda: self._generate_replies(batch))
        for call in batch:
            call.request.usage.seconds += batch_usage.seconds / len(batch)

    def _generate_replies(self, batch: list[_PendingCall]) -> None:
        sampling = batch[0].request.sampling
        try:
            replies = self._model.generate_many(
                [call.request.chat_messages for call in batch],
                max_new_tokens=sampling.max_tokens or MAX_TOKENS,
                temperature=sampling.temperature or 0.0,
                top_p=sampling.top_p or 1.0,
                seed=batch[0].request.seed,
            )
        except (CheckError, RuntimeError) as error:  # torch raises RuntimeError when out of memory
            if len(batch) == 1:
                batch[0].result = TargetError(f"The model failed: {str(error)[:200]}")
                return
        else:
            for index, call in enumerate(batch):
                call.result = replies[index]
            return
        for call in batch:  # retry individually, so that one failing case does not fail the batch
            self._generate_replies([call])
