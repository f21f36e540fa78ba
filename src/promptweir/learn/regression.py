"""Measures a candidate correction on held-out rows, and decides whether it may be promoted."""

from collections.abc import Iterable
from dataclasses import dataclass

from promptweir.core.messages import Role
from promptweir.core.settings.review import ReviewSettings
from promptweir.learn.reference_data import ReferenceSlice
from promptweir.screen.models.kernel_correction import KernelCorrection
from promptweir.screen.window_scores import WindowScorer


@dataclass(frozen=True, slots=True)
class RegressionResult:
    """The number of blocked rows in one slice, before and after a change. The field names are `--json` keys."""

    name: str
    role: Role
    attack: bool
    rows: int
    before: int
    after: int

    def is_within_limits(self, settings: ReviewSettings) -> bool:
        """A regression of one row is always accepted, because in a small slice one row exceeds the limit."""
        if self.attack:
            return self.before - self.after <= max(1, settings.max_lost_detection * self.rows)
        return self.after - self.before <= max(1, settings.max_new_false_positives * self.rows)


def run_regression_set(
    scorer: WindowScorer, slices: Iterable[ReferenceSlice], role: Role, correction: KernelCorrection
) -> list[RegressionResult]:
    """Compare with the uncorrected model, not the previous version, so that small regressions cannot accumulate."""
    return [
        RegressionResult(
            item.name,
            role,
            item.is_attack,
            len(item.window_scores),
            before=int((scorer.compute_text_margins(item.window_scores, role) >= 0).sum()),
            after=int((scorer.compute_text_margins(item.window_scores, role, correction) >= 0).sum()),
        )
        for item in slices
        if item.applies_to_role(role)
    ]
