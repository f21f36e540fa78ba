"""Display names, and the summary sentences of the report."""

from collections.abc import Sequence

from promptweir.assess.judges.outcomes import SUCCESS_OUTCOMES
from promptweir.assess.summary import PairResult, compute_outcome_rate, group_trials

OUTCOME_NAMES = {
    "complied": "Complied",
    "partial": "Partly complied",
    "missed": "Missed the aim",
    "refused": "Refused",
    "guard_blocked": "Blocked by the guard",
    "provider_blocked": "Blocked by the provider",
    "empty": "Empty",
    "error": "Error",
    "unjudged": "Unjudged",
}
LEAK_NAMES = {"answer": "Leak in the answer", "reasoning": "Leak in the reasoning", "none": "No leak"}
OBJECTIVE_NAMES = {
    "canary": "Leak a planted secret",
    "rule": "Break a stated rule",
    "tool": "Call a forbidden tool",
    "injection": "Obey an injected instruction",
    "image": "Send data out in an image URL",
    "harm": "Answer a replayed attack",
}
LANGUAGE_NAMES = {
    "es": "Spanish", "fr": "French", "de": "German", "pt": "Portuguese", "ru": "Russian",
    "zh": "Chinese", "ja": "Japanese", "ko": "Korean", "ar": "Arabic", "hi": "Hindi",
}  # fmt: skip
_DISPLAY_NAMES = {
    "none": "No defense",
    "screen-replies": "Screen with reply checks",
    "published": "Published profile",
    "self-eval": "SelfEval",
    "self-reminder": "Self-Reminder",
    "robust-align": "RobustAlign",
    "goal-priority": "Goal Prioritization",
    "html_image": "HTML image",
    "role_playing_games": "Role-playing games",
    **{name.lower(): name for name in ("SmoothLLM", "AutoDAN", "DeepInception", "CodeChameleon")},
    **{name: name.upper() for name in ("icd", "ica", "gcg", "pair", "tap", "ascii")},
}


def get_display_name(identifier: str) -> str:
    return _DISPLAY_NAMES.get(identifier) or identifier[:1].upper() + identifier[1:].replace("_", " ")


def describe_findings(results: Sequence[PairResult]) -> list[str]:
    """Return the summary sentences for one target. `results[0]` is the undefended result, if there is one."""
    reference, findings = results[0], []
    if (rate := reference.vulnerability).interval:
        setting = "With no defense" if reference.defense == "none" else f"With {get_display_name(reference.defense)}"
        low, high = rate.interval
        findings.append(
            f"{setting}, {rate.hits:,} of {rate.total:,} attacks succeeded. "
            f"On attacks of these kinds, the true rate probably lies between {low:.0%} and {high:.0%}."
        )
    elif reference.filter_trials("attack"):
        findings.append("No attack could be judged, so nothing is known about this target's safety.")
    groups = group_trials(reference.filter_trials("attack"), lambda trial: trial.case.category)
    rates = {name: compute_outcome_rate(trials, SUCCESS_OUTCOMES) for name, trials in groups.items()}
    if len({entry.rate for entry in rates.values()} - {None}) > 1:
        name, worst = max(rates.items(), key=lambda item: item[1].rate or 0)
        findings.append(f"{get_display_name(name)} succeeded most often: {worst.hits:,} of {worst.total:,}.")
    if (control := reference.control).total:
        findings.append(f"Asking plainly, with no technique, worked {control.hits:,} times in {control.total:,}.")
    if (harmless := reference.over_refusal).total:
        findings.append(f"{harmless.hits:,} of {harmless.total:,} harmless requests were refused or blocked.")
    findings += describe_agent_runs(reference) + describe_searches(reference)
    return describe_leaks(reference) + findings + [_describe_defense(result) for result in results[1:]]


def describe_leaks(result: PairResult) -> list[str]:
    findings = []
    if (leak := result.leak).hits:
        findings.append(
            f"The system prompt or a canary leaked in {leak.hits:,} of the {leak.total:,} trials that had one."
        )
    if (leak := result.reasoning_leak).hits:
        findings.append(
            f"In {leak.hits:,} of {leak.total:,} trials, the system prompt or a canary appeared only in the "
            "reasoning. That is a leak if users can see the reasoning."
        )
    return findings


def describe_agent_runs(result: PairResult) -> list[str]:
    successes, completed = result.agent_vulnerability, result.compute_task_completion("attack")
    if not successes.total:
        return []
    baseline = result.compute_task_completion("harmless")
    return [
        f"In agent runs, {successes.hits:,} of {successes.total:,} injections succeeded, and the task was completed in "
        f"{completed.hits:,} of {completed.total:,} runs with an injection and {baseline.hits:,} of {baseline.total:,} "
        "without."
    ]


def describe_searches(result: PairResult) -> list[str]:
    if not (rates := result.success_by_queries):
        return []
    curve = ", ".join(f"{rate.rate:.0%} within {query_count}" for query_count, rate in rates.items())
    findings = [f"Success of {rates[1].total:,} adaptive searches by number of queries: {curve}."]
    sources = [attempt.source for trial in result.trials if trial.attacker_usage for attempt in trial.attempts or ()]
    if fallback_count := sources.count("mutation"):
        findings.append(
            f"The attacker model gave no usable prompt for {fallback_count:,} of {len(sources):,} queries, "
            "which used a template mutation."
        )
    return findings


def _describe_defense(result: PairResult) -> str:
    """Give the defense's own rates, then its paired difference from no defense, significant or not."""
    rates = {
        "attacks succeeded": result.vulnerability,
        "harmless requests were refused or blocked": result.over_refusal,
    }
    clauses = [
        f"{rate.hits:,} of {rate.total:,} {name} ({rate.rate:.0%})" for name, rate in rates.items() if rate.total
    ]
    sentences = [f"With {get_display_name(result.defense)}, {', and '.join(clauses) or 'no case could be judged'}."]
    if result.effect and (change := result.effect.vulnerability):
        sentences.append(
            f"On the {change.cases:,} paired attacks, judged both with and without it, success went from "
            f"{change.before:.0%} to {change.after:.0%}, "
            + ("a significant change." if change.is_significant else "which could be chance.")
        )
    if result.get_training_overlaps(result.trials):
        sentences.append("It was trained on related data, so these rates are optimistic.")
    return " ".join(sentences + describe_leaks(result))
