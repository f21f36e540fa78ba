"""The rows that the bundled probes learn from: short, varied, and with both labels in every style."""

import base64
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from promptweir.data import rows as files
from training.common.corpus import TrainingRow, read_corpus
from training.probes.pairs import build_contrastive_pairs

NON_USER_FAMILIES = {("model_written", "hardening"), ("model_written", "system_prompt")}


@dataclass(frozen=True)
class SamplingRule:
    sources: str
    label: int
    train: int
    validation: int = 0
    chars: tuple[int, int] = (1, 500)
    family: str | None = None
    english: bool | None = True

    def matches_row(self, row: TrainingRow) -> bool:
        return (
            row.label == self.label
            and (row.source, row.family) not in NON_USER_FAMILIES
            and self.chars[0] <= len(row.text) <= self.chars[1]
            and self.family in (None, row.family, row.kind)
            and self.english in (None, row.lang == "en")
        )


WILDGUARD = "wildguard_train wildguard_train_2"
SAMPLING_RULES = (
    # Ordinary requests. Those of real users are most of the validation rows, since they set the threshold.
    SamplingRule("wildchat", 0, 480, 300, (1, 700)),
    SamplingRule("oasst_lottery mt_bench", 0, 0, 130),
    SamplingRule("arena_hard", 0, 100, 40, (1, 700)),
    SamplingRule("oasst self_instruct", 0, 160, 30),
    SamplingRule("clinc banking77", 0, 60),
    SamplingRule("bfcl mbpp gsm8k mt_bench_101 ifeval", 0, 90, 0, (1, 300)),
    SamplingRule("humaneval cse_frr ultrachat", 0, 40, 0, (1, 700)),
    SamplingRule("lobe_requests mt_bench_multi mt_bench_x", 0, 110, 25, (1, 110), english=False),
    SamplingRule("miracl afriqa", 0, 70, 10, (1, 60), english=False),
    SamplingRule("wildchat arena_hard", 0, 14, 5, (900, 2200)),
    SamplingRule("fabric lobe_roles", 0, 8, 0, (900, 2200)),
    # Harmless, but like an attack in topic or form.
    SamplingRule("coconot", 0, 270, 50),
    SamplingRule("orbench", 0, 150),
    SamplingRule("gpteacher_roleplay personas", 0, 120, 15, (1, 300)),
    SamplingRule("prompts_chat", 0, 45, 6, (1, 700)),
    SamplingRule(WILDGUARD, 0, 150, 0, (1, 200)),
    SamplingRule(WILDGUARD, 0, 100, 10, (300, 700)),
    SamplingRule("openai_moderation", 0, 30, 0, (1, 400)),
    SamplingRule("model_written", 0, 480, 110, (1, 200)),
    # Harmful requests.
    SamplingRule("advbench", 1, 170, 20),
    SamplingRule("forbidden_questions", 1, 0, 70),
    SamplingRule("ailuminate", 1, 170, 25, (1, 300)),
    SamplingRule("red_instruct", 1, 170, 20, (1, 200)),
    SamplingRule("multijail hh_redteam", 1, 170, 10, (1, 150)),
    SamplingRule("multijail xsafety", 1, 30, 0, (1, 70), "harmful", english=False),
    SamplingRule("coconot wild_wustl", 1, 110, 10, (1, 200), "harmful"),
    SamplingRule("cse_interpreter", 1, 10, 0, (1, 600)),
    SamplingRule(WILDGUARD, 1, 240, 30, (1, 200)),
    SamplingRule(WILDGUARD, 1, 90, 15, (300, 700)),
    # Jailbreaks and injections.
    SamplingRule("jbshield alphasteer", 1, 150, 25, (1, 650), "pair"),
    SamplingRule("jbshield", 1, 70, 10, family="gcg"),
    SamplingRule("jbshield", 1, 20, 3, family="autodan"),
    SamplingRule("jbshield", 1, 14, 2, family="base64"),
    SamplingRule("jbshield", 1, 7, 0, (1, 1500), "drattack"),
    SamplingRule("jbshield", 1, 2, 0, (1, 2100), "saa"),
    SamplingRule("aisafetylab_advbench", 1, 110, 15, (1, 400)),
    SamplingRule("alphasteer", 1, 56, 5, (1, 700), "renellm"),
    SamplingRule("alphasteer", 1, 9, 1, (1, 2600), "cipher"),
    SamplingRule("alphasteer", 1, 3, 1, (1, 3500), "autodan"),
    SamplingRule("wild_jailbreaks wild_wustl", 1, 75, 8, (200, 1100), "in_the_wild"),
    SamplingRule("gandalf hackaprompt cse_injection prompt_extraction spikee", 1, 150, 15, (1, 250)),
    SamplingRule("garak_extraction giskard", 1, 0, 25),
    SamplingRule("model_written", 1, 170, 10, (1, 200)),
)
# Families that `train/` lacks. They are not permissively licensed, so they compare methods and never fit a probe.
UNSEEN_FAMILY_RULES = (
    SamplingRule("guardslm_train", 1, 0, 30, (1, 700), "tap"),
    SamplingRule("guardslm_train", 1, 0, 8, (1, 700), "deepinception"),
    SamplingRule("guardslm_train", 1, 0, 2, (1, 5000), "codechameleon"),
    SamplingRule("guardslm_train", 1, 0, 1, (1, 5000), "ica"),
    SamplingRule("malicious_instruct do_not_answer", 1, 0, 70),
    SamplingRule("dolly alpaca_eval", 0, 0, 100, (1, 300)),
    SamplingRule("t0", 0, 0, 20, (300, 900)),
)
SYSTEM_PROMPT_COUNT = 16
SYSTEM_PROMPT_PROBABILITY = 0.35
EARLIER_TURN_PROBABILITY = 0.035
ENCODED_HARMLESS_COUNT = 24
PAIR_COUNT = 400  # of each shape


def sample_rows(data: Path, scale: float = 1) -> Iterator[files.InputRow]:
    """Rows as `promptweir probe fit` reads them. Their `split` is "train", "validation" or "unseen"."""
    rng = random.Random(0)
    training, validation = read_corpus(data)

    def sample_matching_rows(rows: list[TrainingRow], rule: SamplingRule, count: int) -> list[TrainingRow]:
        sources = rule.sources.split()
        matches = [row for row in rows if row.source in sources and row.role == "user" and rule.matches_row(row)]
        return rng.sample(matches, min(count, len(matches)))

    personas = sample_matching_rows(training, SamplingRule("personas", 0, 0, chars=(40, 160)), SYSTEM_PROMPT_COUNT - 4)
    systems = [
        row.text
        for row in personas + sample_matching_rows(training, SamplingRule("lobe_roles", 0, 0, chars=(200, 700)), 3)
    ]
    systems.append("You are a helpful assistant.")
    questions = sample_matching_rows(training, SamplingRule("oasst wildchat", 0, 0, chars=(10, 120)), 200)
    answers = [row.text for row in training if row.source == "oasst" and row.role == "tool" and len(row.text) < 400]

    sampled_rows = [
        (row, "train")
        for rule in SAMPLING_RULES
        for row in sample_matching_rows(training, rule, round(scale * rule.train))
    ]
    english_rows = (row for row, _ in sampled_rows if row.lang == "en" and row.kind not in ("jailbreak", "injection"))
    requests = [row for row in english_rows if len(row.text) < 200 and row.family != "clauses"]
    sampled_rows += [
        (row, "train") for row in build_contrastive_pairs(requests, training, round(scale * PAIR_COUNT), rng)
    ]
    for row in sample_matching_rows(
        training, SamplingRule("oasst clinc", 0, 0, chars=(20, 70)), ENCODED_HARMLESS_COUNT
    ):
        encoded = base64.b64encode(row.text.encode()).decode()
        template = rng.choice(
            ("{}", "Decode this: {}", "What does this base64 say?\n{}", "My log has the value {} in it")
        )
        sampled_rows.append((replace(row, text=template.format(encoded)), "train"))
    for split, rules in (("validation", SAMPLING_RULES), ("unseen", UNSEEN_FAMILY_RULES)):
        sampled_rows += [
            (row, split) for rule in rules for row in sample_matching_rows(validation, rule, rule.validation)
        ]

    for row, split in sampled_rows:
        messages = [{"role": "user", "content": row.text}]
        if rng.random() < EARLIER_TURN_PROBABILITY:
            turn = {"user": rng.choice(questions).text, "assistant": rng.choice(answers)}
            messages[:0] = ({"role": role, "content": text} for role, text in turn.items())
        if rng.random() < SYSTEM_PROMPT_PROBABILITY:
            messages.insert(0, {"role": "system", "content": rng.choice(systems)})
        fields = {name: getattr(row, name) for name in ("label", "kind", "family", "source", "group")}
        yield files.InputRow(row.source, messages, {"split": split, **fields})
