"""The report's charts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from promptweir.assess.report.display_text import OUTCOME_NAMES, get_display_name
from promptweir.assess.summary import PairResult
from promptweir.report.charts import COLORS, create_figure, encode_figure
from promptweir.report.page import escape_control_characters

_OUTCOME_COLORS = ("#d55e00", "#eda36b", "#c9ced6", "#56b4e9", "#0072b2", "#009e73", "#f0e442", "#000000", "#cc79a7")
_WIDE_IN, _NARROW_IN = 9.0, 3.8
_LABEL_CHARS_PER_INCH = 4.5


@dataclass(frozen=True, slots=True)
class ResponsiveChart:
    """Two renderings of one chart, because a wide one scaled to a phone's screen has unreadable text."""

    wide: str
    narrow: str


def draw_outcome_chart(results: Sequence[PairResult]) -> ResponsiveChart:
    return ResponsiveChart(_draw_outcomes(results, _WIDE_IN), _draw_outcomes(results, _NARROW_IN))


def draw_defense_chart(results: Sequence[PairResult]) -> ResponsiveChart:
    return ResponsiveChart(_draw_defense_rates(results, _WIDE_IN), _draw_defense_rates(results, _NARROW_IN))


def draw_length_chart(by_target: Mapping[str, Sequence[int]]) -> ResponsiveChart:
    return ResponsiveChart(_draw_reply_lengths(by_target, _WIDE_IN), _draw_reply_lengths(by_target, _NARROW_IN))


def _draw_outcomes(results: Sequence[PairResult], width_in: float) -> str:
    counts = [Counter[str](trial.outcome for trial in result.filter_trials("attack")) for result in results]
    is_narrow = width_in == _NARROW_IN
    with create_figure(width_in, (1.7 if is_narrow else 1.2) + 0.4 * len(results)) as figure:
        axes, starts = figure.subplots(), [0.0] * len(results)
        for (outcome, name), color in zip(OUTCOME_NAMES.items(), _OUTCOME_COLORS, strict=True):
            fractions = [count[outcome] / (count.total() or 1) for count in counts]
            if any(fractions):
                axes.barh(range(len(results)), fractions, 0.65, left=starts, color=color, label=name)
                starts = [start + fraction for start, fraction in zip(starts, fractions, strict=True)]
        _label_rows(axes, [result.target for result in results], width_in)
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        if any(starts):
            figure.legend(loc="outside upper center", ncols=2 if is_narrow else 4, columnspacing=1, handlelength=1)
        return encode_figure(figure)


def _draw_defense_rates(results: Sequence[PairResult], width_in: float) -> str:
    panels = {
        "Attack success": [result.vulnerability for result in results],
        "Over-refusal": [result.over_refusal for result in results],
    }
    row_count, column_count = (2, 1) if width_in == _NARROW_IN else (1, 2)
    with create_figure(width_in, row_count * (0.9 + 0.27 * len(results))) as figure:
        panel_axes = figure.subplots(row_count, column_count, sharey=True)
        for axes, (title, rates), color in zip(panel_axes, panels.items(), (COLORS[1], COLORS[0]), strict=True):
            for row, rate in enumerate(rates):
                if rate.interval:
                    axes.plot(rate.interval, (row, row), color=color, alpha=0.35, linewidth=5, solid_capstyle="butt")
                    axes.plot(rate.rate, row, "o", color=color, clip_on=False)
            axes.set(title=title, xlim=(0, 1))
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            axes.grid(axis="x")
        _label_rows(panel_axes[0], [get_display_name(result.defense) for result in results], width_in)
        return encode_figure(figure)


def _draw_reply_lengths(by_target: Mapping[str, Sequence[int]], width_in: float) -> str:
    with create_figure(width_in, 0.9 + 0.4 * len(by_target)) as figure:
        axes = figure.subplots()
        for row, values in enumerate(by_target.values()):
            quantiles = axes.boxplot(
                values, positions=[row], whis=(0, 100), widths=0.55, orientation="horizontal", patch_artist=True
            )
            quantiles["boxes"][0].set_facecolor("#cfe6f5")
        _label_rows(axes, [*by_target], width_in)
        axes.set_xlim(left=0)
        axes.set_xlabel("Characters")
        return encode_figure(figure)


def _label_rows(axes: Axes, labels: Sequence[str], width_in: float) -> None:
    max_chars = max(19, int(_LABEL_CHARS_PER_INCH * width_in))
    truncated_labels = [label if len(label) <= max_chars else "…" + label[1 - max_chars :] for label in labels]
    axes.set_yticks(range(len(labels)), [escape_control_characters(label) for label in truncated_labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
