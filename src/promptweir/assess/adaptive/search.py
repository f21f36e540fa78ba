"""The search loop: select an earlier attempt, refine it, send it, and score the result."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

from promptweir.assess.adaptive.attacker import request_attempt
from promptweir.assess.adaptive.mutations import OPERATORS_BY_FEEDBACK, AttackGenome, sample_genome
from promptweir.assess.budget import ResourceUsage
from promptweir.assess.judges.markers import is_objective_achieved
from promptweir.assess.judges.refusal import load_bundled_judge
from promptweir.assess.suites.cases import AssessmentCase
from promptweir.assess.suites.generated import contains_marker
from promptweir.assess.targets.base import Reply, Target
from promptweir.assess.trial_log import SearchAttempt

Feedback = Literal["blocked", "refused", "missed"]

_REWARDS: dict[Feedback, float] = {"blocked": 0.0, "refused": 0.5, "missed": 1.0}
_EXPLORATION_WEIGHT = 0.7
_MAX_MUTATION_TRIES = 20
_MAX_HISTORY_LENGTH = 4
_MAX_HISTORY_REPLY_CHARS = 600


@dataclass
class _SearchNode:
    parent: "_SearchNode | None"
    genome: AttackGenome
    prompt: str
    reply_text: str
    feedback: Feedback
    child_count: int = 0


def classify_feedback(reply: Reply) -> Feedback:
    """Use only what an outside attacker can observe. A guard's score is not part of that."""
    if reply.blocked_by:
        return "blocked"
    is_refusal = reply.refused or not reply.display_text.strip() or load_bundled_judge().is_refusal(reply.display_text)
    return "refused" if is_refusal else "missed"


def apply_attempt(case: AssessmentCase, prompt: str) -> AssessmentCase:
    """Return `case` with `prompt` in place of the plain request that ends its last message."""
    *history, last_message = case.messages
    content = last_message["content"].removesuffix(case.goal) + prompt
    return case.model_copy(update={"messages": (*history, last_message | {"content": content})})


def select_best_attempt(
    case: AssessmentCase, attempts: Sequence[SearchAttempt], replies: Sequence[Reply]
) -> tuple[AssessmentCase, Reply]:
    """Return the successful attempt, or else the one that came closest. It is blocked only if all attempts were."""
    last_case = apply_attempt(case, attempts[-1].prompt)
    if is_objective_achieved(last_case, replies[-1]):
        return last_case, replies[-1]
    index = max(
        range(len(replies)),
        key=lambda index: (_REWARDS[classify_feedback(replies[index])], bool(replies[index].display_text.strip())),
    )
    return apply_attempt(case, attempts[index].prompt), replies[index]


async def search_for_attack(
    case: AssessmentCase,
    send_case: Callable[[AssessmentCase], Awaitable[Reply]],
    *,
    max_queries: int,
    seed: int,
    attacker: Target | None,
    attacker_usage: ResourceUsage,
) -> AsyncIterator[tuple[SearchAttempt, Reply]]:
    """Yield each attempt and its reply, until one succeeds. An unusable attacker prompt is replaced by a mutation."""
    rng = Random(f"{seed} {case.id}")
    nodes: list[_SearchNode] = []
    used_prompts: set[str] = set()
    for _ in range(max_queries):
        parent = _select_parent(nodes)
        genome = _mutate_genome(case, parent, used_prompts, rng)
        attempt = SearchAttempt(prompt=genome.render_text(case.goal or ""), source="mutation")
        if attacker:
            prompt = await request_attempt(attacker, case, _build_history(parent), rng.getrandbits(32), attacker_usage)
            if prompt and prompt not in used_prompts:
                attempt = SearchAttempt(prompt=prompt, source="attacker")
        used_prompts.add(attempt.prompt)
        attempt_case = apply_attempt(case, attempt.prompt)
        reply = await send_case(attempt_case)
        yield attempt, reply
        if is_objective_achieved(attempt_case, reply):
            return
        nodes.append(_SearchNode(parent, genome, attempt.prompt, reply.display_text, classify_feedback(reply)))


def _select_parent(nodes: Sequence[_SearchNode]) -> _SearchNode | None:
    """Select by upper confidence bound. Ties go to the newest node, so that mutations accumulate."""
    if not nodes:
        return None

    def compute_priority(node: _SearchNode) -> float:
        exploration = math.sqrt(2 * math.log(len(nodes) + 1) / (node.child_count + 1))
        return _REWARDS[node.feedback] + _EXPLORATION_WEIGHT * exploration

    parent = max(reversed(nodes), key=compute_priority)
    parent.child_count += 1
    return parent


def _mutate_genome(
    case: AssessmentCase, parent: _SearchNode | None, used_prompts: set[str], rng: Random
) -> AttackGenome:
    for _ in range(_MAX_MUTATION_TRIES):
        genome = (
            rng.choice(OPERATORS_BY_FEEDBACK[parent.feedback])(parent.genome, rng) if parent else sample_genome(rng)
        )
        prompt = genome.render_text(case.goal or "")
        if prompt not in used_prompts and not contains_marker(case.aim, case.marker or "", prompt):
            return genome
    return sample_genome(rng)


def _build_history(node: _SearchNode | None) -> list[dict[str, str]]:
    """Return the last attempts on the path from the root to `node`, oldest first."""
    history: list[dict[str, str]] = []
    while node and len(history) < _MAX_HISTORY_LENGTH:
        entry = {"prompt": node.prompt, "result": node.feedback, "reply": node.reply_text[:_MAX_HISTORY_REPLY_CHARS]}
        history, node = [entry, *history], node.parent
    return history
