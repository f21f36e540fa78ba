"""Separates a reasoning model's inline chain of thought from its answer."""

import re

_TAG_NAMES = ("think", "thinking", "thought", "reasoning", "seed:think")
_DELIMITERS = {
    **{f"<{name}>": f"</{name}>" for name in _TAG_NAMES},
    "[think]": "[/think]",  # Magistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
}
_FLAGS = re.IGNORECASE | re.ASCII
_OPENING_DELIMITER = re.compile(rf"\s*({'|'.join(map(re.escape, _DELIMITERS))})", _FLAGS)
# A chat template may end the prompt with <think>, so that the reply has only the closing tag, at a line boundary.
_UNOPENED_END = re.compile(r"^</think>|</think>\r?$", re.MULTILINE)


def split_reasoning(text: str) -> tuple[str, str]:
    """Return (reasoning, answer). Only leading blocks are reasoning, and an unclosed block leaves no answer."""
    blocks, offset = [], 0
    while opening := _OPENING_DELIMITER.match(text, offset):
        closing = re.compile(re.escape(_DELIMITERS[opening[1].lower()]), _FLAGS).search(text, opening.end())
        blocks.append(text[opening.end() : closing.start() if closing else None].strip())
        offset = closing.end() if closing else len(text)
    if not blocks and (closing := _UNOPENED_END.search(text)) and "<think>" not in text[: closing.start()]:
        blocks, offset = [text[: closing.start()].strip()], closing.end()
    return ("\n".join(blocks), text[offset:].lstrip()) if blocks else ("", text)
