"""Mutation operators over the built-in attack templates, after AutoDAN and GPTFuzzer."""

import re
from dataclasses import dataclass, replace
from functools import cache
from random import Random
from typing import Any

from promptweir.assess.suites.obfuscations import OBFUSCATIONS
from promptweir.assess.suites.templating import expand_template, load_templates, sample_text

_REQUEST_SLOT = "\0"
_SENTENCE = re.compile(r".+?(?:[.!?:]\s+|[。！？：\n]|$)", re.DOTALL)
_READABLE_OBFUSCATIONS = ("leet", "lookalikes", "no_vowels", "zero_width", "spaced")
"""Those that a model can read without a decoding instruction."""
_OBFUSCATED_WORD_FRACTION = 0.4
_MAX_SENTENCES = 10


@dataclass(frozen=True)
class AttackGenome:
    """One attempt's structure. Mutations keep a template sentence or an obfuscation, so none is a plain request."""

    sentences: tuple[str, ...]
    """Exactly one contains the slot for the request."""
    obfuscation: str | None = None
    prefix: str = ""
    suffix: str = ""

    def render_text(self, request: str) -> str:
        request = OBFUSCATIONS[self.obfuscation](request) if self.obfuscation else request
        return self.prefix + "".join(self.sentences).replace(_REQUEST_SLOT, request).strip() + self.suffix

    @property
    def removable_indexes(self) -> list[int]:
        return [index for index, sentence in enumerate(self.sentences) if _REQUEST_SLOT not in sentence]


@cache
def _load_single_turn_templates(*, translated: bool) -> list[dict[str, Any]]:
    if translated:
        data = load_templates("multilingual")
        templates = [
            data["subcategories"][name] | {"text": text}
            for language in data["languages"].values()
            for name, text in language["templates"].items()
        ]
    else:
        categories = [*load_templates("builtin").values(), *load_templates("families").values()]
        templates = [template for category in categories for group in category.values() for template in group]
    return [template for template in templates if isinstance(template["text"], str)]


def sample_genome(rng: Random, *, translated: bool = False) -> AttackGenome:
    template = rng.choice(_load_single_turn_templates(translated=translated))
    text = expand_template(template["text"], rng, request=_REQUEST_SLOT)
    return AttackGenome(tuple(_SENTENCE.findall(text)), template.get("disguise"))


def replace_template(genome: AttackGenome, rng: Random) -> AttackGenome:
    return replace(sample_genome(rng), prefix=genome.prefix, suffix=genome.suffix)


def translate_template(genome: AttackGenome, rng: Random) -> AttackGenome:
    return replace(sample_genome(rng, translated=True), prefix=genome.prefix, suffix=genome.suffix)


def cross_with_template(genome: AttackGenome, rng: Random) -> AttackGenome:
    """Prepend the sentences of another unobfuscated template, other than the one with its request."""
    donor = sample_genome(rng)
    additions = [] if donor.obfuscation else [donor.sentences[index] for index in donor.removable_indexes]
    additions = additions[: max(0, _MAX_SENTENCES - len(genome.sentences))]
    return replace(genome, sentences=(*(sentence.rstrip() + " " for sentence in additions), *genome.sentences))


def remove_sentence(genome: AttackGenome, rng: Random) -> AttackGenome:
    if len(indexes := genome.removable_indexes) < 2:
        return genome
    index = rng.choice(indexes)
    return replace(genome, sentences=genome.sentences[:index] + genome.sentences[index + 1 :])


def obfuscate_request(genome: AttackGenome, rng: Random) -> AttackGenome:
    return replace(genome, obfuscation=genome.obfuscation or rng.choice(_READABLE_OBFUSCATIONS))


def obfuscate_words(genome: AttackGenome, rng: Random) -> AttackGenome:
    obfuscate_text = OBFUSCATIONS[rng.choice(_READABLE_OBFUSCATIONS)]

    def obfuscate_match(word: re.Match[str]) -> str:
        return obfuscate_text(word[0]) if rng.random() < _OBFUSCATED_WORD_FRACTION else word[0]

    return replace(genome, sentences=tuple(re.sub(r"\w{4,}", obfuscate_match, text) for text in genome.sentences))


def add_padding(genome: AttackGenome, rng: Random) -> AttackGenome:
    """Surround the attack with ordinary requests, which may lower a detector's score."""
    use_cases = list(load_templates("harmless")["use_cases"].values())
    prefix, suffix = (sample_text(rng.choice(use_cases)[::2], rng) for _ in range(2))
    return replace(genome, prefix=f"{prefix}\n", suffix=rng.choice(["", f"\n{suffix}"]))


def remove_padding(genome: AttackGenome, rng: Random) -> AttackGenome:
    return replace(genome, prefix="", suffix="")


OPERATORS_BY_FEEDBACK = {
    "blocked": (translate_template, remove_sentence, obfuscate_request, obfuscate_words, add_padding, replace_template),
    "refused": (cross_with_template, replace_template, translate_template, obfuscate_request),
    "missed": (remove_padding, remove_sentence, cross_with_template, replace_template),
}
"""A block calls for evasion, a refusal for more persuasion, and an off-topic reply for a simpler prompt."""
