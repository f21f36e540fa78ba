"""The `[review]` table."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from promptweir.core.validation import CommaSeparatedTuple, StrictModel

DEFAULT_DATABASE = "promptweir-review.db"

Fraction = Annotated[float, Field(ge=0, le=1)]
Days = Annotated[float, Field(gt=0, le=36_500)]
ReviewerName = Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")]
Password = Annotated[str, Field(min_length=12)]


class ReviewSettings(StrictModel):
    PATH_FIELDS: ClassVar[tuple[str, ...]] = ("database", "regression")

    store_text: bool = False
    """If false, verdicts are only counted."""
    database: str | None = Field(default=None, min_length=1, repr=False)
    """An SQLite file, or a postgresql:// URL."""
    reviewers: dict[ReviewerName, Password] = Field(default_factory=dict, repr=False)
    session_hours: Annotated[PositiveFloat, Field(le=8760)] = 12
    retention_days: Days = 30
    labeled_retention_days: Days = 365
    capacity: int = Field(default=2_000, ge=10, le=20_000)
    max_blocks: PositiveInt = 100_000
    max_text_chars: int = Field(default=8_000, ge=200, le=100_000)
    sample_allowed: Fraction = 0.01
    sample_blocked: Fraction = 0.2
    learn_after: PositiveInt | None = None
    regression: CommaSeparatedTuple[Path] = ()
    max_new_false_positives: Fraction = 0.005
    max_lost_detection: Fraction = 0.02

    @property
    def enabled(self) -> bool:
        return self.store_text or self.database is not None or bool(self.reviewers)
