"""Applies the reply checks to a complete reply in this process, as for an agent framework."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from promptweir.core.errors import CheckError
from promptweir.core.messages import GuardInput
from promptweir.core.verdict import Verdict
from promptweir.enforcement.response_scanner import ResponseScanner
from promptweir.formats.displayed_text import DisplayedField
from promptweir.formats.json_values import iterate_strings

if TYPE_CHECKING:
    from promptweir.screen.guard import Guard


def filter_reply_fields(
    guard: "Guard", messages: GuardInput, reply: object, fields: Sequence[DisplayedField]
) -> Verdict | None:
    """Rewrite `fields`, which are in the JSON value `reply`. Return the verdict if the reply must be withheld.

    A failed check counts as a block. The guard's listener receives the verdict unless it is "allow".
    """
    try:
        scanner = ResponseScanner(guard.create_reply_checker(messages))
    except CheckError as error:
        return guard.notify_listener(Verdict.from_error(str(error), guard.model_version))
    scanner.filter_reply([*iterate_strings(reply), "".join(field.text for field in fields)], fields)
    if (verdict := scanner.build_verdict()) is not None:
        guard.notify_listener(verdict)
    return scanner.stop_verdict
