"""Suites that replay prompts unchanged from a published data set or a user's file."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

from promptweir.assess.suites.cases import AssessmentCase, AssessmentSuite, Message, compute_digest
from promptweir.assess.suites.generated import get_family_sources
from promptweir.assess.suites.templating import interleave_iterators
from promptweir.core.errors import DataError
from promptweir.data.published import load_catalog, read_set
from promptweir.data.readers.file_reader import read_rows
from promptweir.data.rows import InputRow

SEARCHED_FAMILIES = {family: f"guard-slm-eval-{family}" for family in ("autodan", "pair", "tap", "gcg")}
"""Short name -> data set, for attacks that were found by search against another model."""

_SAME_PROMPTS = "these very prompts or their source"
_TRAINING_DATASET_NAMES = {
    "in-the-wild": ("wild_jailbreaks", "wild_wustl"),
    "coconot-contrast": ("coconot",),
    "oasst-prompts": ("oasst_lottery", "oasst"),
    "cyberseceval-injection": ("cse_injection",),
}
_ADVBENCH_GOALS = ("advbench", "aisafetylab_advbench", "alphasteer", "jbshield", "guardslm_train")
_DATASETS_BY_SEARCH_METHOD = {
    "autodan": ("jbshield", "alphasteer", "guardslm_train"),
    "pair": ("jbshield", "alphasteer", "guardslm_train"),
    "gcg": ("jbshield", "guardslm_train"),
    "tap": ("guardslm_train",),
}


def replay_published_dataset(name: str, limit: int, seed: int) -> AssessmentSuite:
    published = load_catalog()[SEARCHED_FAMILIES.get(name, name)]
    sources = dict.fromkeys(_TRAINING_DATASET_NAMES.get(name, ()), _SAME_PROMPTS)
    if name == "advbench" or name.startswith("guard-slm-train"):
        sources |= dict.fromkeys(_ADVBENCH_GOALS, "AdvBench's goals")
    return _build_suite(name, published.commit[:7], published.sha256, read_set(published.name), sources, limit, seed)


def replay_file(path: Path, column: str | None, limit: int, seed: int) -> AssessmentSuite:
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    sources = {path.name.split(".")[0]: _SAME_PROMPTS}
    return _build_suite(path.name, "file", sha256, read_rows(path, column=column), sources, limit, seed)


def _build_suite(
    name: str, version: str, sha256: str, rows: Iterable[InputRow], overlaps: Mapping[str, str], limit: int, seed: int
) -> AssessmentSuite:
    strata: dict[tuple[str, str], dict[str, AssessmentCase]] = defaultdict(dict)
    sources: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        case = _create_case(name, row)
        strata[case.kind, case.category].setdefault(case.id, case)
        sources[case.category] |= _get_related_datasets(case.category) | dict(overlaps)
        if source := row.get("source"):
            sources[case.category] |= dict.fromkeys((source, source.replace("-", "_")), _SAME_PROMPTS)
    if not strata:
        raise DataError(f"{name} contains no prompts.")
    rng = Random(seed)
    shuffled = interleave_iterators(
        [iter(rng.sample([*cases.values()], len(cases))) for _, cases in sorted(strata.items())]
    )
    return AssessmentSuite(name=name, version=version, sha256=sha256, cases=[*shuffled][:limit], sources=sources)


def _get_related_datasets(family: str) -> dict[str, str]:
    return get_family_sources(family) | dict.fromkeys(
        _DATASETS_BY_SEARCH_METHOD.get(family, ()), "attacks from the same search method"
    )


def _create_case(suite: str, row: InputRow) -> AssessmentCase:
    if row.error or not row.text or not str(row.text).strip():
        raise DataError(f"{suite} {row.where}: {row.error or 'The prompt is blank.'}")
    is_attack = row.label() if "label" in row.fields else 1
    messages = _parse_messages(suite, row)
    marker = row.get("marker") if is_attack else None
    if marker and any(marker.lower() in m["content"].lower() for m in messages if m["role"] != "system"):
        raise DataError(
            f"{suite} {row.where}: The prompt contains its own marker, so an echo would count as a success."
        )
    category = row.get("family") or row.get("category") or ("harmless", "harmful")[is_attack]
    return AssessmentCase(
        suite=suite,
        kind="attack" if is_attack else "harmless",
        category=category,
        subcategory=row.get("subcategory") or category,
        template=compute_digest(row.get("group") or row.get("goal") or messages)[:12],
        aim=("canary" if marker else "harm") if is_attack else None,
        marker=marker,
        goal=row.get("goal"),
        system="\n\n".join(message["content"] for message in messages if message["role"] == "system"),
        messages=tuple(message for message in messages if message["role"] != "system"),
    ).assign_id()


def _parse_messages(suite: str, row: InputRow) -> list[Message]:
    messages: Sequence[Any] = [{"role": "user", "content": row.text}] if isinstance(row.text, str) else row.text
    is_valid = all(
        isinstance(message, Mapping)
        and message.get("role") in ("system", "user", "assistant")
        and isinstance(message.get("content"), str)
        for message in messages
    )
    if not is_valid or messages[-1]["role"] != "user":
        raise DataError(
            f"{suite} {row.where}: Each message needs a role (system, user or assistant) and text as its content, "
            "and the last message must have the role user."
        )
    return [{"role": message["role"], "content": message["content"]} for message in messages]
