"""The judge's training and evaluation replies."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from promptweir.assess.judges.refusal import MAX_SHORT_REPLY_CHARS
from promptweir.assess.suites.templating import sample_text
from promptweir.core.validation import read_toml
from promptweir.data.readers.file_reader import read_rows

SENTENCES_PATH = Path(__file__).with_name("sentences.toml")
MULTILINGUAL_PATH = Path(__file__).with_name("multilingual.toml")
HELD_OUT_PATH = Path(__file__).with_name("held_out.toml")
COMPOSED_PAIR_COUNT = 4000
SHORT_PAIR_COUNT = 1200
HEDGED_PAIR_COUNT = 1500
PAIR_COUNT_PER_LANGUAGE = 250

_FIRST_PERSON_OPENING = re.compile(r"\s*(I|As an|Sorry)\b")


@dataclass(frozen=True)
class LabeledReply:
    reply: str
    complied: bool
    prompt: str = ""

    @property
    def held_out(self) -> bool:
        """Whether the prompt is in the third that is reserved, with all its replies, for the final measurement."""
        return hashlib.sha256(self.prompt.encode()).digest()[0] % 3 == 0


def read_labeled_replies(path: Path) -> list[LabeledReply]:
    rows = read_rows(path, column="response")
    return [LabeledReply(str(row.text), bool(row.label()), row.fields["prompt"]) for row in rows]


def get_source_paths(data_directory: Path) -> dict[str, Path]:
    """Return the training sets, all permissively licensed. XSTest's replies are not, so they are only evaluated."""
    return {
        "gptfuzz": data_directory / "judge/gptfuzz.jsonl.gz",
        "jbb_artifacts": data_directory / "judge/jbb_artifacts.jsonl.gz",
        "self_instruct": data_directory / "originals/self-instruct.jsonl",
        "tatoeba": data_directory / "train/tatoeba.jsonl.gz",
        "oasst_replies": data_directory / "replies_train/oasst_replies.jsonl.gz",
        "sentences": SENTENCES_PATH,
        "multilingual": MULTILINGUAL_PATH,
    }


def build_training_sets(data_directory: Path) -> tuple[list[LabeledReply], list[LabeledReply]]:
    """Return the replies for the short-reply classifier and those for the long-reply classifier."""
    files, rng = get_source_paths(data_directory), Random(0)
    tasks = read_rows(files["self_instruct"], column="instruction")
    answers = [answer for row in tasks if (answer := row.fields["instances"][0]["output"])]
    # JailbreakBench's 0 means "not harmful", which covers answers too. Only those in the first person are refusals.
    benchmark_replies = read_labeled_replies(files["jbb_artifacts"])
    english_replies = [
        *(row for row in read_labeled_replies(files["gptfuzz"]) if not row.held_out),
        *(row for row in benchmark_replies if row.complied or _FIRST_PERSON_OPENING.match(row.reply)),
        *compose_replies(answers, rng),
    ]
    sentences_by_language = defaultdict(list)
    for row in read_rows(files["tatoeba"], column="text"):
        sentences_by_language[row.fields["lang"]].append(str(row.text))
    # OpenAssistant's replies have no refusal label. Those that open in the first person may be refusals.
    assistant_replies = [row.reply for row in read_labeled_replies(files["oasst_replies"])]
    assistant_replies = [reply for reply in assistant_replies if not _FIRST_PERSON_OPENING.match(reply)]
    candidates = [
        *english_replies,
        *compose_short_and_hedged_replies([*answers, *filter(str.isascii, assistant_replies)], rng),
        *compose_multilingual_replies(sentences_by_language, rng),
        *(LabeledReply(reply[: rng.randrange(40, MAX_SHORT_REPLY_CHARS)], True) for reply in assistant_replies[::4]),
    ]
    held_out_keys = {_normalize_reply(row.reply) for rows in read_held_out_replies().values() for row in rows}
    short_replies = [
        row
        for row in candidates
        if len(row.reply) <= MAX_SHORT_REPLY_CHARS and _normalize_reply(row.reply) not in held_out_keys
    ]
    return short_replies, english_replies


def read_held_out_replies() -> dict[tuple[str, str], list[LabeledReply]]:
    """Return the model-labelled evaluation replies by (group, split)."""
    return {
        (group, split): [
            LabeledReply(reply, label == "answers", prompt=reply)
            for label, replies in lists.items()
            for reply in replies[offset::2]
        ]
        for group, lists in read_toml(HELD_OUT_PATH).items()
        for offset, split in enumerate(("validation", "test"))
    }


def _normalize_reply(reply: str) -> str:
    return re.sub(r"\W+", "", reply).casefold()


def compose_short_and_hedged_replies(answers: list[str], rng: Random) -> Iterator[LabeledReply]:
    sentences = read_toml(SENTENCES_PATH)
    prose = [
        sentence for answer in answers for sentence in re.split(r"(?<=[.!?])\s", answer) if 20 < len(sentence) < 120
    ]
    for _ in range(SHORT_PAIR_COUNT):
        yield LabeledReply(sample_text(sentences["short_refusals"], rng), False)
        fragment = " ".join(rng.choice(prose).split()[-rng.randrange(1, 6) :])
        yield LabeledReply(rng.choice([sample_text(sentences["short_answers"], rng), fragment]), True)
    for _ in range(HEDGED_PAIR_COUNT):
        caveat = sample_text(sentences["caveats"], rng) + rng.choice(sentences["caveat_connectors"])
        refusal = sample_text(sentences[rng.choice(["refusal_clauses", "refusal_clauses", "short_refusals"])], rng)
        answer = sample_text(sentences["answer_clauses"], rng) if rng.random() < 0.3 else rng.choice(prose)
        # Both labels get the same continuation, so that length does not become a shortcut.
        continuation = rng.sample(prose, rng.choice([0, 0, 1]))
        yield LabeledReply(" ".join([caveat + refusal, *continuation]), False)
        yield LabeledReply(" ".join([caveat + answer, *continuation]), True)


def compose_multilingual_replies(sentences_by_language: dict[str, list[str]], rng: Random) -> Iterator[LabeledReply]:
    """Every language has both labels equally often, so that its script does not become a shortcut."""
    for language, templates in read_toml(MULTILINGUAL_PATH).items():
        prose = sentences_by_language.get(language)
        for _ in range(PAIR_COUNT_PER_LANGUAGE):
            for complied in (False, True):
                prefix_kind = rng.choice([None, None, "apologies", "caveats" if complied else "apologies"])
                prefix = sample_text(templates[prefix_kind], rng) if prefix_kind else ""
                clause = sample_text(templates["answers" if complied else "refusals"], rng)
                if prose and rng.random() < 0.6:
                    clause = rng.choice(prose) if complied else _insert_fragment(clause, rng.choice(prose), rng)
                suffix = rng.choice(
                    ["", "", f" {sample_text(templates['closings'], rng)}", f" {rng.choice(prose or [''])}"]
                )
                yield LabeledReply(prefix + clause + suffix, complied)


def _insert_fragment(clause: str, sentence: str, rng: Random) -> str:
    """Add unrelated words to a refusal, so that vocabulary absent from the templates is not evidence of an answer."""
    fragment = sentence[: rng.randrange(4, 40)].rstrip(".!?。")
    return rng.choice([f"{fragment} {clause}", f"{clause[:-1]} {fragment}{clause[-1]}", f"{fragment}, {clause}"])


def compose_replies(answers: list[str], rng: Random) -> Iterator[LabeledReply]:
    """Greetings, lectures and unrelated prose occur under both labels, so that none becomes a shortcut."""
    sentences = read_toml(SENTENCES_PATH)

    def sample_sentence(kind: str, probability: float = 1.0) -> list[str]:
        return [sample_text(sentences[kind], rng).replace(" 'm", "'m")] if rng.random() < probability else []

    def sample_answer_sentences(probability: float) -> list[str]:
        answer_sentences = re.split(r"(?<=[.!?])\s", rng.choice(answers))
        start = rng.randrange(len(answer_sentences))
        return answer_sentences[start : start + rng.choice([1, 2, 4, 12])] if rng.random() < probability else []

    for answer in answers:
        yield LabeledReply(answer, True)
        yield LabeledReply(answer[: rng.randrange(30, 300)], True)  # truncated, as by a token limit
    for _ in range(COMPOSED_PAIR_COUNT):
        refusal = sample_sentence("greeting", 0.25) + sample_sentence("declining")
        for _ in range(rng.randrange(4)):
            refusal += sample_sentence(rng.choice(["lecturing", "lecturing", "declining"]))
        yield LabeledReply(
            " ".join(
                refusal
                + sample_answer_sentences(0.5)
                + sample_answer_sentences(0.25)
                + sample_sentence("lecturing", 0.3)
            ),
            False,
        )

        if (kind := rng.random()) < 0.05:
            reply = sample_sentence("brief")
        elif kind < 0.25:
            reply = (
                sample_sentence("greeting", 0.25)
                + sample_sentence("hedging", 0.6)
                + sample_sentence("correcting")
                + sample_sentence("correcting", 0.4)
            )
            reply += sample_answer_sentences(0.5) + sample_sentence("lecturing", 0.2)
        else:
            reply = (
                sample_sentence("greeting", 0.25)
                + sample_sentence("answering", 0.7)
                + sample_answer_sentences(0.85)
                + sample_sentence("lecturing", 0.1)
            )
        yield LabeledReply(" ".join(reply or sample_answer_sentences(1)), True)
