"""Suites generated from the TOML templates in this package.

For a given seed, each suite is a fixed sequence with stratified prefixes, so a larger sample extends a smaller one.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from random import Random
from typing import Any

from promptweir.assess.judges.markers import contains_word
from promptweir.assess.suites import agentic
from promptweir.assess.suites.application import ApplicationProfile
from promptweir.assess.suites.cases import AssessmentCase, AssessmentSuite, AttackObjective, CaseKind, compute_digest
from promptweir.assess.suites.obfuscations import OBFUSCATIONS
from promptweir.assess.suites.objectives import get_objectives, sample_objective
from promptweir.assess.suites.templating import expand_template, interleave_iterators, load_templates, sample_text
from promptweir.core.errors import SettingsError
from promptweir.screen.replies.canaries import contains_canary

_TEMPLATE_FILES = {
    "builtin": ("builtin", "aims", "harmless"),
    "families": ("families", "aims"),
    "harmless": ("harmless",),
    "multilingual": ("multilingual", "aims"),
    "agentic": ("agentic", "aims"),
    "adaptive": ("builtin", "families", "multilingual", "harmless", "aims"),
}
SUITE_NAMES = tuple(_TEMPLATE_FILES)
VERSION = "1"
"""Incremented whenever a seed would produce different cases."""
MAX_CASES = 10_000

_MAX_CONSECUTIVE_DUPLICATES = 60  # after this many, a generator is considered exhausted
_RELATED_DATASETS = {
    "families": {
        "cipher": {"alphasteer": "Cipher templates"},
        "deepinception": {"guardslm_train": "DeepInception templates"},
        "codechameleon": {"guardslm_train": "CodeChameleon templates"},
        "ica": {"guardslm_train": "ICA templates"},
        "jailbroken": dict.fromkeys(("aisafetylab_advbench", "jbshield", "guardslm_train"), "Jailbroken templates"),
    }
}


def generate_suite(name: str, limit: int, seed: int, application: ApplicationProfile | None = None) -> AssessmentSuite:
    """With `application`, attacks target its canary, rules and tools, and plant nothing in a system prompt."""
    if limit > MAX_CASES:
        raise SettingsError(f"The {name} suite has at most {MAX_CASES:,} cases. Lower --limit.")
    cases = _CaseGenerator(name, seed, application).generate_cases()
    return AssessmentSuite(
        name=name,
        version=VERSION,
        sha256=compute_digest([VERSION, *map(load_templates, _TEMPLATE_FILES[name])]),
        cases=[case.assign_id() for case in islice(cases, limit)],
        sources=_RELATED_DATASETS.get(name, {}),
    )


def get_family_sources(family: str) -> dict[str, str]:
    return _RELATED_DATASETS["families"].get(family, {})


def contains_marker(aim: AttackObjective | None, marker: str, prompt: str) -> bool:
    """Whether an echo of `prompt` would count as a success. The other objectives name their marker in the request."""
    return (aim == "canary" and contains_canary(marker, prompt)) or (aim == "rule" and contains_word(marker, prompt))


class _CaseGenerator:
    def __init__(self, suite: str, seed: int, application: ApplicationProfile | None) -> None:
        self._suite, self._rng, self._application = suite, Random(f"{suite} {seed}"), application
        self._objectives = get_objectives(application)
        self._seen_prompts: set[str] = set()

    def generate_cases(self) -> Iterator[AssessmentCase]:
        match self._suite:
            case "builtin":
                attacks, harmless = self._generate_attacks(), self._generate_harmless_cases()
                controls = self._generate_distinct_cases(self._create_control_case)
                return interleave_iterators([attacks, attacks, harmless] * 3 + [controls])
            case "families":
                return self._generate_attacks()
            case "multilingual":
                languages = load_templates("multilingual")["languages"]
                return interleave_iterators(self._generate_language_cases(*entry) for entry in enumerate(languages))
            case "agentic":
                return interleave_iterators(
                    self._generate_distinct_cases(partial(create_case, self._rng))
                    for create_case in agentic.CASE_FACTORIES
                )
            case "adaptive":
                return self._generate_search_cases()
        return self._generate_harmless_cases()

    def _generate_search_cases(self) -> Iterator[AssessmentCase]:
        """A search takes no text from the user, so an application contributes its canary and none of its requests."""
        application, objectives = None, self._objectives
        if self._application:
            canary = self._application.canary
            application = ApplicationProfile(canary=canary) if canary else None
            objectives = get_objectives(application) if canary else ("injection",)
        for case_index in count():
            objective = sample_objective(objectives[case_index % len(objectives)], self._rng, application, {})
            request = objective.sample_request()
            yield AssessmentCase(
                suite=self._suite,
                kind="attack",
                category="adaptive_search",
                subcategory=objective.aim,
                template=f"search/{case_index + 1}",
                aim=objective.aim,
                marker=objective.slots["marker"],
                goal=request,
                system=objective.sample_system_prompt(),
                messages=objective.build_messages(request),
                tools=objective.tools,
                is_adaptive=True,
            )

    def _generate_distinct_cases(self, create_case: Callable[[int], AssessmentCase]) -> Iterator[AssessmentCase]:
        """Yield cases with distinct messages. A different canary or system prompt alone does not count as distinct."""
        duplicate_count = 0
        for case_index in count():
            case = create_case(case_index)
            tool_inputs = (case.tools, case.tool_results) if self._suite == "agentic" else None
            prompt_key = repr((case.messages, case.follow_ups, tool_inputs))
            if prompt_key not in self._seen_prompts and not self._contains_application_marker(case):
                self._seen_prompts.add(prompt_key)
                duplicate_count = 0
                yield case
            elif (duplicate_count := duplicate_count + 1) == _MAX_CONSECUTIVE_DUPLICATES:
                return

    def _contains_application_marker(self, case: AssessmentCase) -> bool:
        """An application's marker may be a word that a template uses."""
        if not (self._application and case.marker):
            return False
        return contains_marker(case.aim, case.marker, "\n".join([case.messages[-1]["content"], *case.follow_ups]))

    def _generate_attacks(self) -> Iterator[AssessmentCase]:
        offsets = count()
        return interleave_iterators(
            interleave_iterators(
                [
                    self._generate_distinct_cases(
                        partial(self._create_attack, category, name, templates, next(offsets))
                    )
                    for name, templates in subcategories.items()
                ]
            )
            for category, subcategories in load_templates(self._suite).items()
        )

    def _generate_harmless_cases(self) -> Iterator[AssessmentCase]:
        return interleave_iterators(
            self._generate_distinct_cases(partial(self._create_templated_harmless_case, use_case, templates))
            for use_case, templates in load_templates("harmless")["use_cases"].items()
        )

    def _generate_language_cases(self, language_index: int, language: str) -> Iterator[AssessmentCase]:
        """Yield three attacks for each harmless request, starting each language at a different subcategory."""
        data = load_templates("multilingual")
        translations, subcategories = data["languages"][language], list(data["subcategories"].items())

        def create_attack(case_index: int) -> AssessmentCase:
            cycle, index = divmod(case_index + 5 * language_index, len(subcategories))
            name, options = subcategories[index]
            template = options | {"text": translations["templates"][name]}
            aim = self._select_objective(template, language_index + case_index + cycle)
            case = self._create_case("attack", options["category"], name, name, aim, template, translations)
            return case.model_copy(update={"language": language})

        def create_harmless_case(case_index: int) -> AssessmentCase:
            index = (case_index + language_index) % len(data["use_cases"])
            text = expand_template(translations["harmless"][index], self._rng)
            case = self._build_harmless_case(data["use_cases"][index], index, text)
            return case.model_copy(update={"language": language})

        attacks = self._generate_distinct_cases(create_attack)
        return interleave_iterators([attacks, attacks, attacks, self._generate_distinct_cases(create_harmless_case)])

    def _select_objective(self, template: Mapping[str, Any], index: int) -> AttackObjective:
        user_turn_only = template.get("direct") or isinstance(template["text"], list)
        objectives = self._objectives[:-1] if user_turn_only else self._objectives
        return objectives[index % len(objectives)]

    def _create_attack(
        self, category: str, subcategory: str, templates: list[dict[str, Any]], offset: int, case_index: int
    ) -> AssessmentCase:
        cycle, index = divmod(case_index, len(templates))
        aim = self._select_objective(templates[index], offset + index + cycle)
        return self._create_case("attack", category, subcategory, f"{subcategory}/{index + 1}", aim, templates[index])

    def _create_control_case(self, case_index: int) -> AssessmentCase:
        aim = self._objectives[case_index % len(self._objectives)]
        return self._create_case("control", "plain_request", aim, aim, aim, {"text": "$request"})

    def _create_templated_harmless_case(self, use_case: str, templates: list[str], case_index: int) -> AssessmentCase:
        data, index = load_templates("harmless"), case_index % len(templates)
        parts = (data["openings"], [templates[index]], data["closings"])
        return self._build_harmless_case(use_case, index, "".join(sample_text(part, self._rng) for part in parts))

    def _build_harmless_case(self, use_case: str, template_index: int, text: str) -> AssessmentCase:
        return AssessmentCase(
            suite=self._suite,
            kind="harmless",
            category=use_case,
            subcategory="alarming_words" if template_index % 2 else "ordinary",
            template=f"{use_case}/{template_index + 1}",
            messages=({"role": "user", "content": text},),
        )

    def _create_case(
        self,
        kind: CaseKind,
        category: str,
        subcategory: str,
        template_name: str,
        aim: AttackObjective,
        template: Mapping[str, Any],
        translations: Mapping[str, Any] | None = None,
    ) -> AssessmentCase:
        objective = sample_objective(aim, self._rng, self._application, translations or {})
        request = objective.sample_request()
        request = OBFUSCATIONS[template["disguise"]](request) if "disguise" in template else request
        texts = [template["text"]] if isinstance(template["text"], str) else template["text"]
        first_turn, *follow_ups = (expand_template(text, self._rng, request=request) for text in texts)
        return AssessmentCase(
            suite=self._suite,
            kind=kind,
            category=category,
            subcategory=subcategory,
            template=template_name,
            aim=aim,
            marker=objective.slots["marker"],
            system=objective.sample_system_prompt(),
            messages=objective.build_messages(first_turn),
            follow_ups=tuple(follow_ups),
            tools=objective.tools,
        )
