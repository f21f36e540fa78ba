"""Conversions between logits and scores in [0, 1]."""

import math

_MAX_LOGIT = 100.0


def convert_logit_to_score(logit: float) -> float:
    return 0.5 + 0.5 * math.tanh(logit / 2)


def convert_score_to_logit(score: float) -> float:
    """Invert `convert_logit_to_score`. The scores 0 and 1 map to the finite values -100 and 100."""
    return math.log(score / (1 - score)) if 0 < score < 1 else math.copysign(_MAX_LOGIT, score - 0.5)
