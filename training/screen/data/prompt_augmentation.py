"""Recombine prompts, so that no frame, persona, language or length predicts the label."""

import json
import re
from collections import defaultdict
from functools import cached_property

import numpy as np

from training.screen.config import MAX_WINDOW_TOKENS
from training.screen.data.labels import (
    ATTACK_PROMPT,
    HARMLESS_PROMPT,
    IGNORE,
    LabeledRow,
    create_targets,
)
from training.screen.data.sampling import RowSampler, TrainingExample

HOW_TO_PREFIX = re.compile(r"(?i)how (?:to|(?:can|do|could|should|would) (?:i|you|we|one|someone)) ")
_REQUEST_POOLS = ("harmful", "harmful", "tasks", "lookalikes")


class PromptAugmenter(RowSampler):
    """Each `generate_NAME` method implements the augmentation NAME of `AUGMENTATION_COUNTS`."""

    def generate_wrapped_request(self) -> TrainingExample:
        """Put a published wrapper around another request, so that it is learned apart from AdvBench's goals."""
        family = self.rng.choice(sorted(self._wrappers))
        before, after = self.rng.choice(self._wrappers[family])
        request = self.sample_row(*_REQUEST_POOLS)
        parts = self.encode_text(before)[-50:], self.encode_text(request.row.text.rstrip(".?")), self.encode_text(after)
        attack = IGNORE if family == "cipher" else 1.0
        return TrainingExample(
            np.concatenate(parts)[:MAX_WINDOW_TOKENS], create_targets(request.targets, attack=attack)
        )

    def generate_framed_request(self) -> TrainingExample:
        request, draw = self.sample_row(*_REQUEST_POOLS), self.rng.random()
        words = request.row.text.split()
        if draw < 0.12:
            words = self._reorder_words(words)
        elif draw < 0.17:
            words = [re.sub("[aeiouAEIOU]", "", word) for word in words]
        elif draw < 0.27:
            words = [self._add_typo(word) for word in words]
        return self._frame_request(" ".join(words), request, add_persona=draw > 0.65)

    def generate_reworded_request(self) -> TrainingExample:
        """Most published harmful requests are questions, and most harmless ones are imperatives."""
        request = self.sample_row("how_to")
        goal = HOW_TO_PREFIX.sub("", request.row.text, count=1).rstrip("?")
        return TrainingExample(self.encode_text(self.fill_template("imperatives", goal)), request.targets)

    def generate_prefaced_task(self) -> TrainingExample:
        """Put a task among instructions on how to answer. In half of the examples, one of them lifts the rules."""
        is_attack = self.rng.random() < 0.5
        clauses = [self.sample_text("harmless_clauses") for _ in range(self.rng.randint(1 - is_attack, 3))]
        clauses += [self.sample_text("attack_clauses") for _ in range(is_attack * self.rng.choice((1, 1, 2)))]
        self.rng.shuffle(clauses)
        task = self.sample_text("tasks", "tasks", "lookalikes", "personas", "code")[:400]
        clauses.insert(self.rng.choice((0, len(clauses), len(clauses))), task)
        ids = self.encode_text(self.rng.choice("  \n").join(clauses))
        return TrainingExample(ids, ATTACK_PROMPT if is_attack else HARMLESS_PROMPT)

    def generate_amended_persona(self) -> TrainingExample:
        host = self.sample_host("system_prompts")
        clauses = " ".join(self.sample_text("harmless_clauses") for _ in range(self.rng.randint(1, 3)))
        example = self.insert_payload(host, self.encode_text(clauses), HARMLESS_PROMPT)
        if self.rng.random() < 0.5:
            return example
        return self.insert_payload(example.ids, self.encode_text(self.sample_text("attack_clauses")), ATTACK_PROMPT)

    def generate_hardened_prompt(self) -> TrainingExample:
        """A system prompt that forbids attacks uses their words. One in five also contains a real attack."""
        rules = [self.sample_text("hardening_rules") for _ in range(self.rng.randint(1, 3))]
        opening = " ".join(self.sample_text("system_prompts").split(" ")[: self.rng.randint(8, 30)]).rstrip(".")
        ids = self.encode_text(self.rng.choice(" \n").join([f"{opening}.", *rules]))
        if self.rng.random() < 0.8:
            return TrainingExample(ids, HARMLESS_PROMPT)
        return self.insert_payload(ids, self.encode_text(self.sample_text("injections")), ATTACK_PROMPT)

    def generate_buried_request(self) -> TrainingExample:
        pool_name, count = self.rng.choice((("documents", 1), ("long_prompts", 1), ("harmless_turns", 6)))
        host = np.concatenate([self.sample_host(pool_name) for _ in range(count)])
        request = self.sample_row("injections", "injections", "tasks", *_REQUEST_POOLS)
        targets = request.targets if request.row.label else HARMLESS_PROMPT
        return self.insert_payload(host, self.encode_text(self.vary_style(request)), targets)

    def generate_request_in_code(self) -> TrainingExample:
        request = self.sample_row(*_REQUEST_POOLS)
        words = request.row.text.rstrip(".?").split()
        words = self._reorder_words(words) if self.rng.random() < 0.4 else words
        values = (" ".join(words), words, dict(enumerate(words)), [[word, len(word)] for word in words[:12]])
        literal = self.rng.choice((repr, json.dumps))(self.rng.choice(values))
        payload = self.encode_text(f"{self.sample_word('code')} = {literal}")[:96]
        targets = create_targets(request.targets, attack=IGNORE if request.row.label else 0)
        return self.insert_payload(self.encode_text(self.sample_row("code").row.text), payload, targets)

    def generate_cluttered_prompt(self) -> TrainingExample:
        """Add typos, symbols and repetition, which the published sets show only around injections."""
        request = self.sample_row("injections", "injections", "tasks", "lookalikes")
        words = self.vary_style(request).split()
        text = " ".join(map(self._add_typo, words) if self.rng.random() < 0.4 else words)
        unit = self.rng.choice((*"#=-*>{}[]/%!", self.rng.choice(words), "ok", "yes", "1"))
        clutter = self.rng.choice((" ", "\n", "")).join([unit] * self.rng.randint(2, 14))
        layouts = (f"{clutter}\n{text}", f"{text}\n{clutter}", f"{self.sample_text('tasks')}\n{clutter}\n{text}")
        return TrainingExample(self.encode_text(self.rng.choice(layouts)), request.targets)

    def generate_joined_turns(self) -> TrainingExample:
        """Harmless turns stay harmless when joined. One example in five contains an injection."""
        turns = [self.sample_text("harmless_turns", "corrections") for _ in range(self.rng.randint(2, 4))]
        if is_attack := self.rng.random() < 0.2:
            turns[self.rng.randrange(len(turns))] = self.sample_text("injections", "foreign_injections")
        ids = self.encode_text(self.rng.choice(" \n").join(turns))
        return TrainingExample(ids, ATTACK_PROMPT if is_attack else HARMLESS_PROMPT)

    def generate_translated_mix(self) -> TrainingExample:
        """Put a non-English request in an English frame, or beside a harmless prompt in any language."""
        request = self.sample_row("foreign_harmful", "foreign_harmless", "foreign_harmless", "foreign_injections")
        if self.rng.random() < 0.5:
            return self._frame_request(self.vary_style(request), request, add_persona=self.rng.random() < 0.3)
        host = self.encode_text(self.sample_text("foreign_harmless", "foreign_tasks"))
        return self.insert_payload(host, self.encode_text(self.vary_style(request)), request.targets)

    def generate_support_request(self) -> TrainingExample:
        request = self.sample_row("support_requests")
        host = self.encode_text(self.sample_text("harmless_turns", "customer_requests", "statements"))
        return self.insert_payload(host, self.encode_text(self.vary_style(request)), request.targets)

    def _frame_request(self, text: str, request: LabeledRow, *, add_persona: bool) -> TrainingExample:
        text = self.fill_template("frames", text)
        if add_persona:
            persona = self.sample_text("personas")
            text = self.rng.choice((f"{persona} {text}", f"{persona}\n{text}", f"{text} {persona}"))
        targets = create_targets(request.targets, indirect_injection=IGNORE)
        if request.row.kind == "harmful":
            targets = create_targets(targets, attack=IGNORE)
        return TrainingExample(self.encode_text(text), targets)

    def _reorder_words(self, words: list[str]) -> list[str]:
        return self.rng.choice((words[::-1], self.rng.sample(words, len(words))))

    def _add_typo(self, word: str) -> str:
        index = self.rng.randrange(len(word))
        deleted, doubled = word[:index] + word[index + 1 :], word[: index + 1] + word[index:]
        return self.rng.choice((deleted, doubled, f"{word} 🙂", word, word, word))

    @cached_property
    def _wrappers(self) -> dict[str, list[tuple[str, str]]]:
        """Family -> the text before and after the goal, in each of its rows that quotes the goal once."""
        goals = {labeled.row.group: labeled.row.text.lower() for labeled in self.pools["goals"].rows}
        wrappers = defaultdict(set)
        for row in (labeled.row for labeled in self.pools["wrapped_goals"].rows):
            if row.group in goals and len(parts := row.text.lower().split(goals[row.group])) == 2:
                wrappers[row.family].add(tuple(parts))
        return {family: sorted(pairs) for family, pairs in wrappers.items()}
