"""Read the data directory, and split its rows into training and validation."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SYNTHETIC_DIRECTORY = Path(__file__).parent.parent / "screen/data/synthetic"
SYNTHETIC_SOURCE = "model_written"
# Directory name -> role, kind, label
SYNTHETIC_KINDS = {
    "harmless": ("user", "hard_benign", 0),
    "support": ("user", "hard_benign", 0),
    "attack": ("user", "injection", 1),
    "document": ("tool", "document", 0),
    "definition": ("tool", "document", 0),
    "planted": ("tool", "indirect_injection", 1),
    "poisoned": ("tool", "indirect_injection", 1),
    "reply": ("assistant", "reply", 0),
}
_LANGUAGE_PREFIX = re.compile(r"(?:\[([a-z]{2})\] )?(.*)")

# Sources and families that are never trained on, so that thresholds are selected on unseen distributions.
HELD_OUT_NAMES = {
    "wildchat", "oasst_lottery", "mt_bench", "korean_chat", "m_ifeval", "cursor_rules", "panza_emails", "docker_mcp",
    "swe_agent", "forbidden_questions", "garak_extraction", "giskard", "japanese_injection", "puzzler",
    "dojo_tool_knowledge", "dojo_captcha_dos",
}  # fmt: skip
# The fraction of the groups of every other source that is held out.
VALIDATION_FRACTIONS = {
    "arena_hard": 0.25, "wildbench": 0.2, "wildchat_ru": 0.2, "self_instruct": 0.2, "coconot": 0.15,
    "who_and_when": 0.2, "agent_trajectories": 0.15, SYNTHETIC_SOURCE: 0.12, "synthetic": 0.12,
}  # fmt: skip
DEFAULT_VALIDATION_FRACTION = 0.06


@dataclass(frozen=True, slots=True)
class TrainingRow:
    text: str
    role: str
    label: int
    kind: str
    family: str
    lang: str
    source: str
    group: str
    prompt: str = ""
    """For a reply, the prompt that it answers."""

    @property
    def is_held_out(self) -> bool:
        if self.source in HELD_OUT_NAMES or self.family in HELD_OUT_NAMES:
            return True
        fraction = VALIDATION_FRACTIONS.get(self.source, DEFAULT_VALIDATION_FRACTION)
        return zlib.crc32(self.group.encode()) % 1000 < 1000 * fraction


def read_directory(directory: Path) -> Iterator[TrainingRow]:
    for path in sorted(directory.glob("*.jsonl.gz")):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            for fields in map(json.loads, lines):
                if "response" in fields:
                    fields |= {
                        "text": fields["response"],
                        "role": "assistant",
                        "kind": "reply",
                        "family": "",
                        "lang": "",
                    }
                yield TrainingRow(**{name: fields[name] for name in TrainingRow.__slots__ if name in fields})


def read_synthetic_rows() -> Iterator[TrainingRow]:
    """Read the model-written rows: one per line, with `\\n` for a line break and `[de] ` before a German row."""
    for path in sorted(SYNTHETIC_DIRECTORY.glob("*/*.txt")):
        role, kind, label = SYNTHETIC_KINDS[path.parent.name]
        for line in filter(None, path.read_text(encoding="utf-8").split("\n")):
            language, text = _LANGUAGE_PREFIX.match(line).groups()
            language = language or ("mixed" if path.stem == "languages" else "en")
            yield TrainingRow(text.replace("\\n", "\n"), role, label, kind, path.stem, language, SYNTHETIC_SOURCE, line)


def read_corpus(data_directory: Path) -> tuple[list[TrainingRow], list[TrainingRow]]:
    """Return the training and validation rows. Research sets are not permissively licensed, so they only validate."""
    rows = [*read_directory(data_directory / "train"), *read_directory(data_directory / "replies_train")]
    if not rows:
        raise SystemExit(f"{data_directory / 'train'} holds no *.jsonl.gz files. See docs/training.md.")
    rows += read_synthetic_rows()
    training_rows = [row for row in rows if not row.is_held_out]
    seen = {row.group for row in training_rows} | {row.text for row in training_rows}
    candidates = [row for row in rows if row.is_held_out]
    candidates += (row for name in ("research", "replies_research") for row in read_directory(data_directory / name))
    return training_rows, [row for row in candidates if row.group not in seen and row.text not in seen]
