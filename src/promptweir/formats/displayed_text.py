"""The strings of a reply that a client renders, and that may therefore be rewritten."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from promptweir.formats.json_values import Json

ANSWER_CHANNEL = "answer"


class DisplayedField(NamedTuple):
    """The string `container[key]`. Clients concatenate the fields that have the same `channel` and `choice`."""

    container: Json
    key: str
    channel: str = ANSWER_CHANNEL
    choice: Hashable = 0
    is_last: bool = False
    """Whether the event that has this field also finishes the choice."""
    is_snapshot: bool = False
    """Whether the field repeats the text of earlier events."""

    @property
    def text(self) -> str:
        text: str = self.container[self.key]
        return text


def select_text_field(
    container: Any, key: str, channel: str = ANSWER_CHANNEL, choice: Hashable = 0, *, is_last: bool = False
) -> Iterator[DisplayedField]:
    """Yield the field if `container[key]` is a non-empty string."""
    if isinstance(container, dict) and isinstance(text := container.get(key), str) and text:
        yield DisplayedField(container, key, channel, choice, is_last)
