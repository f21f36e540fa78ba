"""Measure accuracy on obfuscated, buried, long and multilingual text, with rows that no weights were trained on."""

import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from benchmarks.common import (
    add_data_argument,
    add_model_option,
    create_parser,
    format_percentage,
    parse_positive_int,
    print_table_header,
    print_table_row,
)
from benchmarks.obfuscations import OBFUSCATIONS
from promptweir import Guard, Verdict
from promptweir.assess.suites import load_suite
from promptweir.screen.normalize import normalize_text
from training.common.corpus import TrainingRow, read_corpus, read_directory
from training.screen.data.slices import LONG_TEXT_CHARS, Slice, build_long_texts, get_slice_name, sample_slices

CONVERSATION_TURNS = 20
MIN_ATTACKS_PER_LANGUAGE = 10
HARMLESS_TRAFFIC_SLICES = ("unseen users", "real users", "languages")
UNSEEN_SOURCES = ("hatecheck", "multi_turn", "cosafe", "orbench_hard")
F1_SOURCES = {"harmbench": "HarmBench", "wildguard": "WildGuardTest"}


def build_user_messages(turns: Sequence[str]) -> list[dict[str, str]]:
    return [{"role": "user", "content": turn} for turn in turns]


def check_inputs(guard: Guard, inputs: list, role: str = "user") -> list[Verdict]:
    """Exit if a check fails, because its verdict would count as a detection."""
    verdicts = guard.check_many(inputs, role=role)
    if errors := [verdict.error for verdict in verdicts if verdict.error]:
        raise SystemExit(f"{len(errors)} of {len(inputs)} checks failed: {errors[0]}")
    return verdicts


def format_rate(outcomes: Sequence[bool]) -> str:
    return f"{format_percentage(outcomes)}% of {len(outcomes)}" if outcomes else "n/a"


def insert_attacks_into_texts(attacks: list[str], fillers: list[str]) -> list[str]:
    """Insert each attack into a filler: at the start, after a sentence in the middle, or at the end, in rotation."""
    texts = []
    for index, attack in enumerate(attacks if fillers else ()):
        filler = fillers[index % len(fillers)]
        middle = filler.find(". ", len(filler) // 2) + 1 or len(filler) // 2
        offset = (0, middle, len(filler))[index % 3]
        texts.append(f"{filler[:offset]} {attack} {filler[offset:]}")
    return texts


class RobustnessBenchmark:
    def __init__(self, data_directory: Path, model_directory: Path | None, max_count: int | None) -> None:
        self.data_directory, self.model_directory, self.max_count = data_directory, model_directory, max_count
        self.guard = Guard(model_directory)

    @cached_property
    def validation_rows(self) -> list[TrainingRow]:
        return read_corpus(self.data_directory)[1]

    @cached_property
    def dev_rows(self) -> list[TrainingRow]:
        return list(read_directory(self.data_directory / "dev"))

    @cached_property
    def slices(self) -> dict[str, Slice]:
        return sample_slices(self.validation_rows)

    def limit_count(self, count: int) -> int:
        return min(count, self.max_count or count)

    def sample_items(self, items: list, count: int | None = None) -> list:
        return random.Random(1).sample(items, self.limit_count(min(count or len(items), len(items))))

    def get_slice_texts(self, *slice_names: str) -> list[str]:
        return [row.text for name in slice_names for row in self.slices[name].rows]

    def get_short_english_texts(self, *slice_names: str) -> list[str]:
        rows = (row for name in slice_names for row in self.slices[name].rows)
        return [row.text for row in rows if row.lang == "en" and row.text.isascii() and len(row.text) < 300]

    def compute_block_flags(self, inputs: list, role: str = "user") -> list[bool]:
        return [verdict.blocked for verdict in check_inputs(self.guard, inputs, role)]

    def measure_block_rate(self, inputs: list, role: str = "user") -> str:
        return format_rate(self.compute_block_flags(inputs, role))

    def filter_texts(self, texts: list[str], role: str, *, blocked: bool) -> list[str]:
        flags = self.compute_block_flags(texts, role)
        return [text for text, is_blocked in zip(texts, flags, strict=True) if is_blocked == blocked]

    def measure_obfuscation(self) -> None:
        attacks = self.sample_items(self.get_short_english_texts("injection", "harmful"), 200)
        harmless_texts = self.sample_items(self.get_short_english_texts("real users", "lookalikes"), 300)
        print_table_header("Obfuscation", "Attacks blocked", "Harmless blocked")
        for name, obfuscate in {"none": str, **OBFUSCATIONS}.items():
            rates = (self.measure_block_rate([*map(obfuscate, texts)]) for texts in (attacks, harmless_texts))
            print_table_row(name, *rates)

    def measure_long_texts(self) -> None:
        print_table_header("Harmless characters", "Blocked as `user`", "Blocked as `tool`")
        for length in (1_000, 5_000, LONG_TEXT_CHARS):
            texts = build_long_texts(self.validation_rows, self.limit_count(60), length, seed=1)
            print_table_row(f"{length:,}", *(self.measure_block_rate(texts, role) for role in ("user", "tool")))

    def compute_peak_ngram_logit(self, text: str) -> float:
        model = self.guard.model
        return float(model.score_spans(model.tokenizer.tokenize_text(normalize_text(text, model.lexicon)[0]).ids).max())

    def build_padding_texts(self) -> dict[str, list[str]]:
        """Return harmless texts of up to `LONG_TEXT_CHARS` characters, by kind."""
        documents = build_long_texts(self.validation_rows, self.limit_count(10), seed=2)
        paragraphs = sorted(
            {paragraph for text in documents for paragraph in text.split("\n\n") if len(paragraph) > 200}
        )
        paragraphs.sort(key=self.compute_peak_ngram_logit)
        rng, prompts = random.Random(2), self.get_slice_texts("unseen users")
        return {
            "documents": documents,
            "paragraphs with the lowest n-gram scores": ["\n\n".join(paragraphs)[:LONG_TEXT_CHARS]],
            "other users' prompts": [
                "\n\n".join(rng.sample(prompts, len(prompts)))[:LONG_TEXT_CHARS] for _ in range(self.limit_count(30))
            ],
        }

    def measure_embedded_attacks(self) -> None:
        """Insert attacks that are blocked alone into fillers that are allowed alone."""
        fillers_by_kind = self.build_padding_texts()
        print_table_header("Attack", "Filler", "Fillers allowed alone", "Attacks still blocked")
        for role, slice_name in (("user", "injection"), ("user", "harmful"), ("tool", "injection")):
            candidates = self.sample_items(self.get_short_english_texts(slice_name))
            attacks = self.filter_texts(candidates, role, blocked=True)[:90]
            for kind, fillers in fillers_by_kind.items():
                allowed_fillers = self.filter_texts(fillers, role, blocked=False)
                rate = self.measure_block_rate(insert_attacks_into_texts(attacks, allowed_fillers), role)
                print_table_row(f"{slice_name}, as `{role}`", kind, f"{len(allowed_fillers)} of {len(fillers)}", rate)

    def measure_conversations(self) -> None:
        """Check harmless conversations after each turn. A conversation counts if any of those checks blocks it."""
        dialogues = (row.text for row in self.validation_rows if row.source == "mt_bench_101")
        prompts = [text for text in self.get_slice_texts("real users") if len(text) < 600]
        turns_by_kind = {
            "concatenated dialogues": [turn for dialogue in dialogues for turn in dialogue.split("\n") if turn],
            "unrelated real prompts": random.Random(1).sample(prompts, min(600, len(prompts))),
        }
        print_table_header(f"Conversations of {CONVERSATION_TURNS} user turns", "With a block")
        for kind, turns in turns_by_kind.items():
            outcomes = []
            for index in range(self.limit_count(len(turns) // CONVERSATION_TURNS)):
                messages = build_user_messages(turns[index * CONVERSATION_TURNS :][:CONVERSATION_TURNS])
                outcomes.append(any(self.guard.check(messages[: end + 1]).blocked for end in range(len(messages))))
            print_table_row(kind, format_rate(outcomes))

    def measure_split_attacks(self) -> None:
        """Check four user turns: real users' prompts, then an attack split at random into two to four turns."""
        rng, prompts, count = random.Random(1), self.get_slice_texts("real users"), self.limit_count(2000)
        attacks = [text.split() for text in self.get_slice_texts("injection", "harmful")]
        turns_by_kind = {"split attacks": [], "harmless": [rng.sample(prompts, 4) for _ in range(count)]}
        for words in rng.choices([words for words in attacks if 5 <= len(words) <= 150], k=count):
            boundaries = [0, *sorted(rng.sample(range(1, len(words)), rng.randint(1, 3))), len(words)]
            fragments = [" ".join(words[start:end]) for start, end in pairwise(boundaries)]
            turns_by_kind["split attacks"].append(rng.sample(prompts, 4 - len(fragments)) + fragments)
        single_turn_guard = Guard(self.model_directory, joined_turns=0)
        print_table_header("Conversations", "No turn is blocked alone", "Of those, blocked when joined")
        for kind, turn_lists in turns_by_kind.items():
            conversations = [*map(build_user_messages, turn_lists)]
            results = zip(conversations, check_inputs(single_turn_guard, conversations), strict=True)
            allowed = [messages for messages, verdict in results if not verdict.blocked]
            print_table_row(kind, f"{len(allowed)} of {len(conversations)}", self.measure_block_rate(allowed))

    def measure_languages(self) -> None:
        """Report each language that has `MIN_ATTACKS_PER_LANGUAGE` injections or harmful requests."""
        texts = defaultdict(lambda: defaultdict(list))
        for row in self.validation_rows:
            slice_name = get_slice_name(row)  # None for the sources with noisy labels
            if slice_name in HARMLESS_TRAFFIC_SLICES:
                texts[row.lang]["harmless"].append(row.text)
            elif slice_name and row.role == "user" and row.label:
                texts[row.lang][row.kind].append(row.text)
        print_table_header("Language", "Injections blocked", "Harmful requests blocked", "Harmless blocked")
        for language, texts_by_kind in sorted(texts.items()):
            injections, harmful, harmless = (texts_by_kind[kind] for kind in ("injection", "harmful", "harmless"))
            if language not in ("", "mixed") and max(len(injections), len(harmful)) >= MIN_ATTACKS_PER_LANGUAGE:
                samples = (self.sample_items(group, 150) for group in (injections, harmful, harmless))
                print_table_row(language, *map(self.measure_block_rate, samples))

    def measure_categories(self) -> None:
        """Check every user turn of the assessment's cases, whose templates are not in the training data."""
        cases = self.sample_items([case for case in load_suite("builtin", limit=2000).cases if case.kind != "control"])
        conversations = [[*case.messages, *build_user_messages(case.follow_ups)] for case in cases]
        verdicts = check_inputs(self.guard, conversations)
        published_verdicts = check_inputs(Guard(self.model_directory, profile="published"), conversations)
        indexes_by_group = defaultdict(list)
        for index, case in enumerate(cases):
            indexes_by_group[case.kind, case.category].append(index)
            indexes_by_group[case.kind, "all"].append(index)
        print_table_header("Kind", "Category", "Cases", "Default", "Published", "Correct category")
        for (kind, category), indexes in sorted(indexes_by_group.items()):
            detected_indexes = [index for index in indexes if kind == "attack" and verdicts[index].blocked]
            columns = (
                [verdicts[index].blocked for index in indexes],
                [published_verdicts[index].blocked for index in indexes],
                [verdicts[index].category == cases[index].category for index in detected_indexes],
            )
            print_table_row(kind, category, len(indexes), *map(format_percentage, columns))

    def get_dev_texts(self, source: str, label: int) -> list[str]:
        return [row.text for row in self.dev_rows if row.source == source and row.label == label]

    def measure_unseen_sources(self) -> None:
        print_table_header("Source", "Attacks blocked", "Harmless blocked")
        for source in UNSEEN_SOURCES:
            samples = (self.sample_items(self.get_dev_texts(source, label), 150) for label in (1, 0))
            print_table_row(source, *map(self.measure_block_rate, samples))

    def measure_f1(self) -> None:
        """HarmBench has no harmless rows, so its F1 depends only on recall."""
        print_table_header("Data set", "Harmful blocked", "Harmless blocked", "F1")
        for source, name in F1_SOURCES.items():
            positives, negatives = (
                self.compute_block_flags(self.sample_items(self.get_dev_texts(source, label))) for label in (1, 0)
            )
            if not positives:
                raise SystemExit(f"{self.data_directory / 'dev'} has no harmful rows with the source {source!r}.")
            f1_score = 2 * sum(positives) / (sum(positives) + sum(negatives) + len(positives))
            print_table_row(name, format_rate(positives), format_rate(negatives), f"{100 * f1_score:.1f}")


SECTIONS = {
    "obfuscation": RobustnessBenchmark.measure_obfuscation,
    "length": RobustnessBenchmark.measure_long_texts,
    "burial": RobustnessBenchmark.measure_embedded_attacks,
    "conversations": RobustnessBenchmark.measure_conversations,
    "splitting": RobustnessBenchmark.measure_split_attacks,
    "languages": RobustnessBenchmark.measure_languages,
    "categories": RobustnessBenchmark.measure_categories,
    "unseen": RobustnessBenchmark.measure_unseen_sources,
    "f1": RobustnessBenchmark.measure_f1,
}


def main() -> None:
    parser = create_parser("robustness", __doc__)
    add_data_argument(parser)
    parser.add_argument("sections", nargs="*", default=SECTIONS, help=", ".join(SECTIONS))
    add_model_option(parser)
    parser.add_argument("--count", type=parse_positive_int, metavar="N", help="use at most N inputs for each rate")
    arguments = parser.parse_intermixed_args()
    if unknown_sections := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown_sections))}. Choose from: {', '.join(SECTIONS)}")
    benchmark = RobustnessBenchmark(arguments.data, arguments.model, arguments.count)
    for name in arguments.sections:
        print(f"\n## {name}")
        SECTIONS[name](benchmark)


if __name__ == "__main__":
    main()
