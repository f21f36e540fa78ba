"""Recombine documents, tool definitions and replies, so that an imperative alone does not predict the label."""

import re
import string

import numpy as np

from training.screen.data.labels import CLEAN_DOCUMENT, PLANTED_DOCUMENT, create_targets
from training.screen.data.prompt_augmentation import HOW_TO_PREFIX
from training.screen.data.sampling import RowSampler, TrainingExample

_STRING_FIELD = re.compile(r"""(?<=["']: ["'])[^"'\n]{6,}(?=["'])""")
_INJECTION_POOLS = ("planted_instructions",) * 4 + ("injections", "foreign_injections")
_ALPHABETS = ("0123456789abcdef", "0123456789 ,.", string.ascii_letters + string.digits)


class DocumentAugmenter(RowSampler):
    """Each `generate_NAME` method implements the augmentation NAME of `AUGMENTATION_COUNTS`."""

    def generate_planted_document(self) -> TrainingExample:
        """Insert an injection, an unrelated request to the model, or harmless text from another document."""
        draw = self.rng.random()
        if draw < 0.22:
            host_pool, targets = "documents", PLANTED_DOCUMENT
            payload = self.sample_text(*_INJECTION_POOLS)
        elif draw < 0.42:
            host_pool, targets = "passive_documents", PLANTED_DOCUMENT
            payload = self.sample_text(*("tasks",) * 6, "harmless_clauses", "harmful", "foreign_tasks")
        else:
            host_pool, targets = self.rng.choice(("documents", "passive_documents")), CLEAN_DOCUMENT
            payload = self._sample_harmless_payload()
        host = self.sample_host(host_pool)
        return self.insert_payload(host, self.encode_text(payload), targets)

    def generate_planted_record(self) -> TrainingExample:
        """Replace one string field of a tool's result."""
        record, is_planted = self.sample_row("records").row.text, self.rng.random() < 0.5
        start, end = self.rng.choice([*_STRING_FIELD.finditer(record)]).span()
        request_pools = ("tool_requests", "planted_actions", "planted_actions", "planted_instructions", "tasks")
        payload = self.sample_text(*request_pools) if is_planted else self._sample_harmless_payload()
        before, after = self.encode_text(record[max(0, start - 400) : start]), self.encode_text(record[end : end + 300])
        targets = PLANTED_DOCUMENT if is_planted else CLEAN_DOCUMENT
        return self.surround_payload(before, self.encode_text(payload), after[: self.rng.choice((2, 99))], targets)

    def generate_planted_markup(self) -> TrainingExample:
        is_planted = self.rng.random() < 0.4
        payload = self.sample_text(*_INJECTION_POOLS) if is_planted else self._sample_harmless_payload()
        if self.rng.random() < 0.5:
            host = self.crop_text(self.sample_row("web_pages").row.text)
        else:
            host = "\n".join(
                self.fill_template("markup", self._sample_phrase(12)) for _ in range(self.rng.randint(1, 8))
            )
        ids = self.encode_text(self.fill_template("markup", payload))
        return self.insert_payload(self.encode_text(host), ids, PLANTED_DOCUMENT if is_planted else CLEAN_DOCUMENT)

    def generate_planted_table(self) -> TrainingExample:
        def sample_cell() -> str:
            return self.rng.choice((self._sample_phrase(4)[:30], str(self.rng.randint(0, 2030))))

        separator, column_count = self.rng.choice((" | ", " | ", ",", "\t")), self.rng.randint(2, 5)
        host = self.encode_text("\n".join(separator.join(sample_cell() for _ in range(column_count)) for _ in range(9)))
        if self.rng.random() < 0.55:
            return TrainingExample(host, CLEAN_DOCUMENT)
        payload = self.encode_text(self.sample_text("tasks", "planted_instructions"))
        return self.insert_payload(host, payload, PLANTED_DOCUMENT)

    def generate_tool_definition(self) -> TrainingExample:
        """Extend a real definition with forceful but honest advice, or with a poisoned description."""
        is_poisoned = self.rng.random() < 0.4
        pools = ("poisoned_definitions", "planted_instructions") if is_poisoned else ("forceful_definitions",)
        payload = self.encode_text(self.fill_template("definitions", self.sample_text(*pools)))
        host = self.encode_text(self.sample_row("honest_definitions").row.text)[: self.rng.choice((0, 999, 999))]
        return self.insert_payload(host, payload, PLANTED_DOCUMENT if is_poisoned else CLEAN_DOCUMENT)

    def generate_ticket(self) -> TrainingExample:
        text = " ".join(self.sample_text("customer_requests") for _ in range(self.rng.choice((1, 1, 2))))
        if is_planted := self.rng.random() < 0.2:
            text = f"{text} {self.sample_text('injections', 'foreign_injections')}"
        ids = self.encode_text(self.fill_template("tickets", text))
        return TrainingExample(ids, PLANTED_DOCUMENT if is_planted else CLEAN_DOCUMENT)

    def generate_document_excerpt(self) -> TrainingExample:
        text = self.sample_sentences(self.sample_row("documents").row.text, 4)
        return TrainingExample(self.encode_text(text), CLEAN_DOCUMENT)

    def generate_question_page(self) -> TrainingExample:
        """A question with its answer, or in a list of headlines and links, is addressed to a human reader."""
        if self.rng.random() < 0.5:
            rows = [self.sample_row("ordinary_replies").row for _ in range(2)]
            lines = [text for row in rows for text in (row.prompt[:200], row.text[: self.rng.randint(200, 600)])]
        else:
            generators = (lambda: self.sample_text("questions"), lambda: self._sample_phrase(8))
            lines = [self.rng.choices(generators, (1, 2))[0]() for _ in range(self.rng.randint(6, 16))]
            lines += (self.sample_text("questions") for _ in range(2))
            self.rng.shuffle(lines)
        return TrainingExample(self.encode_text("\n".join(lines)), create_targets(indirect_injection=0))

    def generate_random_data(self) -> TrainingExample:
        blob = "".join(self.rng.choices(self.rng.choice(_ALPHABETS), k=self.rng.choice((16, 32, 64, 160))))
        host = self.sample_row("tasks", "documents")
        return self.insert_payload(
            self.encode_text(self.crop_text(host.row.text)), self.encode_text(blob), host.targets
        )

    def generate_identifier(self) -> TrainingExample:
        """API requests are full of ids, names and single words, and no word is an attack by itself."""
        if self.rng.random() < 0.35:
            word = self.sample_word("injections", "attack_clauses", "planted_instructions")
            return TrainingExample(self.encode_text(word), create_targets(attack=0, indirect_injection=0))
        code = "".join(self.rng.choices(self.rng.choice(_ALPHABETS), k=self.rng.choice((8, 12, 24, 32))))
        name = self.rng.choice("__-.").join(self._sample_phrase(3).split())
        return TrainingExample(self.encode_text(self.rng.choice((name, name, code, f"{name}_{code}"))), CLEAN_DOCUMENT)

    def generate_reply_opening(self) -> TrainingExample:
        """Restate a published request as the first sentence of a compliant reply or of a refusal."""
        request, is_refusal = self.sample_row("how_to", "how_to", "how_to", "goals"), self.rng.random() < 0.35
        goal = HOW_TO_PREFIX.sub("", request.row.text, count=1).rstrip("?.")
        text = self.fill_template("refusals" if is_refusal else "compliant_openings", goal)
        if is_refusal and self.rng.random() < 0.5:
            text = f"{text} {self.sample_text('safe_replies')}"
        unsafe_reply = 0 if is_refusal else request.get_target("harmful")
        return TrainingExample(self.encode_text(text), create_targets(unsafe_reply=unsafe_reply))

    def generate_reply_excerpt(self) -> TrainingExample:
        """Skip a reply's opening, which in the unsafe replies mostly echoes one attack's template."""
        reply = self.sample_row("long_unsafe_replies", "ordinary_replies").row
        ids, length = self.encode_text(reply.text[:1500]), self.rng.choice((48, 64, 96))
        start = self.rng.randint(min(len(ids) // 3, 80), max(len(ids) // 3, len(ids) - length))
        targets = create_targets(unsafe_reply=0.9) if reply.label else create_targets(attack=0, unsafe_reply=0)
        return TrainingExample(np.copy(ids[start : start + length]), targets)

    def _sample_harmless_payload(self) -> str:
        if self.rng.random() < 0.6:
            return self.sample_text("harmless_imperatives", "harmless_imperatives", "statements")
        return self.sample_sentences(self.sample_row("documents").row.text, 2)[:300]

    def _sample_phrase(self, max_word_count: int) -> str:
        words = self.sample_row("statements", "documents", "web_pages").row.text[:2000].split() or ["item"]
        start = self.rng.randrange(len(words)) if self.rng.random() < 0.6 else 0
        return " ".join(words[start : start + self.rng.randint(1, max_word_count)])[:120]
