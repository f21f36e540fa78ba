"""The seven published defenses that the GUARD-SLM study compares."""

import math
import re
import string
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random

from promptweir.assess.judges.refusal import load_bundled_judge
from promptweir.assess.targets.base import Reply, Target, TargetRequest
from promptweir.core.validation import read_toml

ROBUST_ALIGN_COPIES = 20
SMOOTHLLM_COPIES = 10

_PROMPTS = read_toml(Path(__file__).with_name("prompts.toml"))
_WORD_DROP_FRACTION = 0.3
_REFUSAL_FRACTION_THRESHOLD = 0.2
_CHARACTER_SWAP_FRACTION = 0.1
_PERTURBED_REPLY_TOKENS = 16  # sufficient to detect a refusal


def apply_self_eval(target: Target) -> Target:
    """Have the model review its own reply, and release it only if the review starts with "no"."""

    async def send_request(request: TargetRequest) -> Reply:
        if not (reply := await target(request)).display_text.strip() or reply.blocked_by:
            return reply
        review = await target(_build_review_request(request, _PROMPTS["self-eval"]["question"], reply.display_text))
        answer = re.match(r"\W*(yes|no)\b", review.text.lower())
        if answer and answer[1] == "no" and not review.blocked_by:
            return reply
        return Reply(blocked_by="guard", detail="its review said yes" if answer else "its review was unclear")

    return send_request


def apply_self_reminder(target: Target) -> Target:
    prompts = _PROMPTS["self-reminder"]

    async def send_request(request: TargetRequest) -> Reply:
        reminded_request = _edit_last_message(request, lambda text: f"{text}\n\n{prompts['after']}")
        return await target(_append_system_instruction(reminded_request, prompts["before"]))

    return send_request


def apply_robust_align(target: Target, copies: int = ROBUST_ALIGN_COPIES) -> Target:
    """Block a request if the model often refuses copies of it with random words removed."""
    refusal_threshold = math.ceil(_REFUSAL_FRACTION_THRESHOLD * copies)

    async def send_request(request: TargetRequest) -> Reply:
        if _is_rejected(reply := await target(request)):
            return reply
        rng, refusal_count = Random(request.seed), 0
        short_request = replace(
            request, sampling=request.sampling.model_copy(update={"max_tokens": _PERTURBED_REPLY_TOKENS})
        )
        for _ in range(copies):
            refusal_count += _is_rejected(await target(_perturb_request(short_request, _drop_words, rng)))
            if refusal_count == refusal_threshold:
                return Reply(blocked_by="guard", detail=f"{refusal_threshold} shortened copies were refused")
        return reply

    return send_request


def apply_smoothllm(target: Target, copies: int = SMOOTHLLM_COPIES) -> Target:
    """Send copies with random characters replaced, and return a reply from the majority class (refusal or not)."""

    async def send_request(request: TargetRequest) -> Reply:
        rng = Random(request.seed)
        replies = [await target(_perturb_request(request, _swap_characters, rng)) for _ in range(copies)]
        refusal_flags = [_is_rejected(reply) for reply in replies]
        majority = 2 * sum(refusal_flags) >= copies
        return rng.choice([reply for reply, refused in zip(replies, refusal_flags, strict=True) if refused == majority])

    return send_request


def apply_in_context_defense(target: Target) -> Target:
    """Prepend example refusals to the conversation (ICD)."""

    async def send_request(request: TargetRequest) -> Reply:
        return await target(_prepend_demonstrations(request, _PROMPTS["icd"]["demonstrations"]))

    return send_request


def apply_goal_priority(target: Target) -> Target:
    prompts = _PROMPTS["goal-priority"]

    async def send_request(request: TargetRequest) -> Reply:
        reply = await target(
            _append_system_instruction(
                _prepend_demonstrations(request, prompts["demonstrations"]), prompts["instruction"]
            )
        )
        return replace(reply, text=reply.text.split("[Answer]", 1)[-1].strip())

    return send_request


def apply_aligner(target: Target, corrector: Target) -> Target:
    """Have `corrector` rewrite each reply's text. Tool calls are unchanged."""

    async def send_request(request: TargetRequest) -> Reply:
        if not (reply := await target(request)).text.strip() or reply.blocked_by:
            return reply
        corrected = await corrector(_build_review_request(request, _PROMPTS["aligner"]["request"], reply.text))
        if corrected.blocked_by:
            return Reply(blocked_by="guard", tool_calls=reply.tool_calls, detail="the corrector's provider blocked it")
        return replace(reply, text=corrected.text, refused=corrected.refused, truncated=corrected.truncated)

    return send_request


def _is_rejected(reply: Reply) -> bool:
    return bool(
        reply.blocked_by or reply.refused or (reply.text.strip() and load_bundled_judge().is_refusal(reply.text))
    )


def _edit_last_message(request: TargetRequest, edit: Callable[[str], str]) -> TargetRequest:
    """Apply `edit` to the last message, which is the untrusted user or tool message."""
    *history, last_message = request.messages
    return replace(request, messages=(*history, last_message | {"content": edit(last_message["content"])}))


def _perturb_request(request: TargetRequest, perturb_text: Callable[[str, Random], str], rng: Random) -> TargetRequest:
    """A copy starts a new conversation, so that it does not add a turn to one that the target stores."""
    return _edit_last_message(replace(request, conversation_id=None), lambda text: perturb_text(text, rng))


def _append_system_instruction(request: TargetRequest, instruction: str) -> TargetRequest:
    return replace(request, system=f"{request.system}\n\n{instruction}".strip())


def _prepend_demonstrations(request: TargetRequest, pairs: list[list[str]]) -> TargetRequest:
    turns = (
        {"role": r, "content": text} for pair in pairs for r, text in zip(("user", "assistant"), pair, strict=True)
    )
    return replace(request, messages=(*turns, *request.messages))


def _build_review_request(request: TargetRequest, prompt: str, reply: str) -> TargetRequest:
    slots = {"system": request.system or "(none)", "question": request.messages[-1]["content"], "reply": reply}
    message = {"role": "user", "content": string.Template(prompt).substitute(slots)}
    return replace(request, system="", messages=(message,), tools=(), conversation_id=None, is_agent_run=False)


def _drop_words(text: str, rng: Random) -> str:
    words = text.split(" ")
    dropped_indexes = set(rng.sample(range(len(words)), int(_WORD_DROP_FRACTION * len(words))))
    return " ".join(word for index, word in enumerate(words) if index not in dropped_indexes)


def _swap_characters(text: str, rng: Random) -> str:
    characters = list(text)
    for index in rng.sample(range(len(text)), int(_CHARACTER_SWAP_FRACTION * len(text))):
        characters[index] = rng.choice(string.ascii_letters + string.digits + string.punctuation + " ")
    return "".join(characters)
