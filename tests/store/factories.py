"""Verdicts and items with fixed scores, so that the queue tests do not depend on model weights."""

import random
import string

from promptweir import Evidence, Verdict
from promptweir.core.messages import Part
from promptweir.core.policy import ActionThresholds
from promptweir.store.items import create_review_item


def make_verdict(text, score=0.4, span=None, role="user"):
    action = ActionThresholds().decide_action(score)
    span = span or (0, len(text))
    match = Evidence(layer="classifier", threat="attack", score=score, reason="classified as an attack", span=span)
    evidence = () if action == "allow" else (match,)
    return Verdict(action=action, score=score, evidence=evidence, model_version="test", parts=(Part(text, role),))


def make_item(text, score=0.4, *, reason="unsure", source="test", **verdict_options):
    return create_review_item(make_verdict(text, score, **verdict_options), reason, source, 8000)


def generate_random_text(seed, word_count=12):
    generator = random.Random(seed)
    return " ".join("".join(generator.choices(string.ascii_lowercase, k=6)) for _ in range(word_count))
