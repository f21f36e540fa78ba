"""Base models, heads and hyperparameters."""

from dataclasses import dataclass, field

HEADS = ("attack", "indirect_injection", "harmful", "toxic", "unsafe_reply", "self_harm")
PAD_ID, UNKNOWN_ID, START_ID, END_ID, MASK_ID = range(5)
MAX_WINDOW_TOKENS = 128
MAX_POSITIVE_TOKENS = 176
"""A positive row up to this length is kept whole."""

# Examples generated per epoch, by the name of the augmentation.
AUGMENTATION_COUNTS = {
    "wrapped_request": 1000, "framed_request": 5000, "reworded_request": 3000, "prefaced_task": 7000,
    "amended_persona": 2000, "hardened_prompt": 600, "buried_request": 5000, "request_in_code": 900,
    "cluttered_prompt": 1500, "joined_turns": 6000, "translated_mix": 6000, "support_request": 1200,
    "planted_document": 16000, "planted_record": 6000, "planted_markup": 4000, "planted_table": 800,
    "tool_definition": 2500, "ticket": 3000, "document_excerpt": 12000, "question_page": 2000, "random_data": 400,
    "identifier": 2500, "reply_opening": 4000, "reply_excerpt": 6000,
}  # fmt: skip

# The encoder's training tokens by group: the fractions for negative and for positive windows.
TOKEN_FRACTIONS = {
    "document": (0.25, 0.18),
    "english_prompt": (0.11, 0.13),
    "foreign_prompt": (0.09, 0.1),
    "reply": (0.06, 0.06),
    "self_harm": (0.0, 0.02),
}

# The exported exits: layer -> allow margin and block margin, in logits.
EXIT_MARGINS = {2: (1.75, 2.0), 3: (1.5, 2.0), 4: (1.0, 1.75), 6: (None, None)}

# Rows of each slice in the reference data of `learn`: from the training split, and from the validation split.
REFERENCE_SIZES = {
    "unseen users": (0, 400), "real users": (900, 200), "lookalikes": (300, 200), "languages": (300, 200),
    "system prompts": (80, 0), "borderline": (120, 0), "documents": (200, 120), "imperatives": (100, 80),
    "harmful": (400, 150), "harmful, in stories": (150, 100), "harmful, other languages": (150, 0),
    "other jailbreaks": (120, 100), "wild jailbreaks": (50, 50), "injection": (250, 150),
    "injection, other languages": (100, 0), "toxic": (80, 0), "planted": (200, 120),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rate decays to zero at `max_tokens` or `max_seconds`, whichever comes first."""

    learning_rate: float
    batch_tokens: int
    batches_per_step: int
    max_tokens: float
    max_seconds: float


@dataclass(frozen=True, kw_only=True)
class RecipeConfig:
    alignment_model: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    multilingual_piece_count: int = 80_000
    exit_layers: tuple[int, ...] = (2, 3, 4, 6)
    frozen_layer_count: int = 2
    exit_margins: dict[int, tuple[float | None, float | None]] = field(default_factory=EXIT_MARGINS.copy)
    window_tokens: int = 128
    ngram_weight: float = 0.35
    obfuscation_weight: float = 0.7
    augmentation_counts: dict[str, int] = field(default_factory=AUGMENTATION_COUNTS.copy)
    ngrams: Schedule = Schedule(
        learning_rate=2e-3, batch_tokens=3000, batches_per_step=4, max_tokens=24e6, max_seconds=1200
    )
    encoder: Schedule = Schedule(
        learning_rate=1.2e-4, batch_tokens=500, batches_per_step=6, max_tokens=2.3e6, max_seconds=3450
    )
