"""Convert a probe's logits to a verdict, and fuse that with the screen's verdict."""

from collections.abc import Sequence
from dataclasses import replace

from promptweir.core.messages import GuardInput, Part
from promptweir.core.policy import ActionThresholds
from promptweir.core.scores import convert_logit_to_score
from promptweir.core.verdict import Action, Evidence, Verdict
from promptweir.formats.generic import extract_parts
from promptweir.probe.classifiers import Floats
from promptweir.probe.conversation import count_leading_system_messages, normalize_messages
from promptweir.probe.prompt import Span, TokenizedPrompt

_EVIDENCE_REASON = "the model's activations resemble those of jailbreaks and harmful requests"


def extract_untrusted_parts(messages: GuardInput, role: str) -> tuple[Part, ...]:
    first_index = count_leading_system_messages(normalize_messages(messages))
    return tuple(part for part in extract_parts(messages, role) if part.message >= first_index or role == "tool")


def build_probe_verdict(
    logits: Floats, spans: Sequence[Span], prompt: TokenizedPrompt, parts: tuple[Part, ...], model_version: str
) -> Verdict:
    """The probe has one score for both jailbreaks and harmful requests, which is reported as "attack"."""
    score = convert_logit_to_score(float(logits.max()))
    action = ActionThresholds().decide_action(score)
    evidence = []
    if action is not Action.ALLOW and (part := _find_evidence_part(spans[int(logits.argmax())], prompt, parts)):
        evidence.append(
            Evidence(
                layer="probe",
                threat="attack",
                score=score,
                reason=_EVIDENCE_REASON,
                span=(0, len(part.text or "")),
                message=part.message,
                part=part.path,
            )
        )
    return Verdict(
        action=action,
        score=score,
        scores={"attack": score},
        evidence=tuple(evidence),
        model_version=model_version,
        parts=parts,
    )


def fuse_verdicts(screen_verdict: Verdict, probe_verdict: Verdict) -> Verdict:
    """Take the more severe action, so that the probe never allows what the screen blocks."""
    primary, secondary = sorted(
        (screen_verdict, probe_verdict), key=lambda verdict: (verdict.action.severity, verdict.score), reverse=True
    )
    screened_paths = {(part.message, part.path) for part in screen_verdict.parts}
    probe_only_parts = tuple(part for part in probe_verdict.parts if (part.message, part.path) not in screened_paths)
    return replace(
        screen_verdict,
        parts=screen_verdict.parts + probe_only_parts,
        action=primary.action,
        score=max(screen_verdict.score, probe_verdict.score),
        scores={**screen_verdict.scores, "attack": max(screen_verdict.scores.get("attack", 0.0), probe_verdict.score)},
        category=primary.category or secondary.category,
        evidence=primary.evidence + secondary.evidence,
        model_version=probe_verdict.model_version,
    )


def _find_evidence_part(span: Span, prompt: TokenizedPrompt, parts: Sequence[Part]) -> Part | None:
    """Return the longest content string of the message in which `span` ends."""
    message_index = max((index for index, (start, _) in prompt.message_spans.items() if start < span[1]), default=0)
    candidates = (part for part in parts if part.message == message_index and part.path.startswith("content"))
    return max(candidates, key=lambda part: len(part.text or ""), default=None)
