"""The alert webhook. Blocks are batched, so that at most one alert is sent in each interval."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

import httpx2

log = logging.getLogger("promptweir")

_SEND_INTERVAL_S = 1
_MAX_LISTED_RECORDS = 20


class AlertWebhook:
    def __init__(self, url: str, on_drop: Callable[[int], object]) -> None:
        self._url, self._on_drop = url, on_drop
        self._decision_records: list[Mapping[str, object]] = []
        self._block_count = 0

    def add_record(self, record: Mapping[str, object]) -> None:
        self._block_count += 1
        if len(self._decision_records) < _MAX_LISTED_RECORDS:
            self._decision_records.append(record)

    @asynccontextmanager
    async def run_sender(self) -> AsyncIterator[None]:
        stop_event = asyncio.Event()
        sender = asyncio.create_task(self._run_send_loop(stop_event))
        try:
            yield
        finally:
            stop_event.set()
            await sender

    async def _run_send_loop(self, stop_event: asyncio.Event) -> None:
        async with httpx2.AsyncClient() as client:
            while self._block_count or not stop_event.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop_event.wait(), _SEND_INTERVAL_S)
                if self._block_count:
                    await self._send_alert(client)

    async def _send_alert(self, client: httpx2.AsyncClient) -> None:
        decision_records, block_count, self._decision_records, self._block_count = (
            self._decision_records,
            self._block_count,
            [],
            0,
        )
        verb = "would have blocked" if decision_records[0]["shadow"] else "blocked"
        noun = "request" if block_count == 1 else "requests"
        text = f"promptweir {verb} {block_count:,} {noun}, starting with id {decision_records[0]['id']}."
        try:
            async with asyncio.timeout(5):
                response = await client.post(
                    self._url, json={"text": text, "count": block_count, "decisions": decision_records}
                )
            response.raise_for_status()
        except (httpx2.HTTPError, TimeoutError) as error:  # its message would reveal the URL
            log.warning("The alert webhook failed with %s.", type(error).__name__)
            self._on_drop(block_count)
