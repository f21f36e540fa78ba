"""Write the layer analysis as an HTML page and a JSON file."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import cycle, groupby
from pathlib import Path
from typing import Any

import numpy as np

from promptweir.probe.analysis.layers import LayerResult
from promptweir.probe.training.examples import ProbeExample
from promptweir.probe.training.svm import PAPER_MAX_TOKENS
from promptweir.report.charts import COLORS, create_figure, encode_figure
from promptweir.report.page import escape_control_characters, write_page

FORMAT_VERSION = 1
_PLOT_COLUMNS = 4
_MAX_LEGEND_FAMILIES = 14


def write_report(
    path: Path,
    llm: str,
    results: Sequence[LayerResult],
    *,
    training: Sequence[ProbeExample],
    points: Sequence[ProbeExample],
    too_long: Mapping[str, int],
) -> None:
    groups = {name: list(group_results) for name, group_results in groupby(results, lambda result: result.group)}
    metadata: dict[str, Any] = {
        "llm": llm,
        "trained_on": dict(Counter(example.source for example in training)),
        "too_long": dict(too_long),
    }
    write_page(
        path,
        Path(__file__).with_name("layers.html"),
        title=f"Layer analysis of {llm}",
        results=results,
        best=select_best_layer(results),
        groups=groups,
        curves=_render_rate_chart(groups),
        maps={name: _render_embedding_plots(group_results, points) for name, group_results in groups.items()},
        points=len(points),
        max_tokens=PAPER_MAX_TOKENS,
        mean_rates=_compute_mean_rates,
        **metadata,
    )
    layers = [{name: value for name, value in asdict(result).items() if name != "embedding"} for result in results]
    summary = {"format": "promptweir-layers", "format_version": FORMAT_VERSION, **metadata, "layers": layers}
    path.with_suffix(".json").write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")


def select_best_layer(results: Sequence[LayerResult]) -> LayerResult:
    return max(results, key=lambda result: (result.detection.rate or 0) - (result.false_positives.rate or 0))


def _compute_mean_rates(results: Sequence[LayerResult]) -> list[float]:
    """Return a table row of mean rates: all attacks, each family, all harmless rows, each source."""
    rows = [(r.detection, *r.by_family.values(), r.false_positives, *r.by_source.values()) for r in results]
    return list(np.mean([[rate.rate or 0 for rate in row] for row in rows], axis=0))


def _render_rate_chart(groups: Mapping[str, Sequence[LayerResult]]) -> str:
    results = [result for group_results in groups.values() for result in group_results]
    layers = [result.layer for result in results]
    series = {
        "Attacks blocked": ([result.detection for result in results], COLORS[0], "-"),
        "Attacks blocked at 2% false positives": ([r.detection_at_2_percent for r in results], COLORS[0], ":"),
        "Harmless rows blocked": ([result.false_positives for result in results], COLORS[1], "-"),
    }
    with create_figure(10, 4) as figure:
        axes = figure.subplots()
        for name, group_results in groups.items():
            first, last = group_results[0].layer, group_results[-1].layer
            axes.axvspan(first - 0.5, last + 0.5, color="#f0f2f5" if name == "middle" else "white", zorder=0)
            axes.text((first + last) / 2, 104, name, ha="center", color=COLORS[6])
        for label, (rates, color, style) in series.items():
            axes.plot(layers, [100 * (rate.rate or 0) for rate in rates], style, color=color, marker=".", label=label)
            if style == "-":
                low, high = 100 * np.array([rate.interval for rate in rates]).T
                axes.fill_between(layers, low, high, color=color, alpha=0.12, linewidth=0)
        axes.set(xlabel="Layer", ylabel="Percent", ylim=(0, 110), xticks=layers[:: 1 + len(layers) // 40])
        axes.grid(axis="y")
        figure.legend(loc="outside lower center", ncols=3)
        return encode_figure(figure)


def _render_embedding_plots(results: Sequence[LayerResult], points: Sequence[ProbeExample]) -> str:
    family_counts = Counter(point.family for point in points if point.label)
    legend_families = [family for family, _ in family_counts.most_common(_MAX_LEGEND_FAMILIES)]
    index_by_family = {family: index for index, family in enumerate(legend_families)}
    series_indexes = np.array(
        [index_by_family.get(point.family, len(legend_families)) if point.label else -1 for point in points]
    )
    colors = [color for color in COLORS if color != COLORS[6]]  # gray is for harmless rows
    styles = zip(cycle(colors), (marker for marker in "^sx" for _ in colors), strict=False)
    series = [("harmless", ("#b6bcc6", "o")), *zip([*legend_families, "other attacks"], styles, strict=False)]
    row_count = -(-len(results) // _PLOT_COLUMNS)
    with create_figure(10, 2.4 * row_count + 0.7) as figure:
        for index, result in enumerate(results):
            axes = figure.add_subplot(
                row_count, _PLOT_COLUMNS, index + 1, title=f"Layer {result.layer}", xticks=[], yticks=[]
            )
            axes.spines[:].set(visible=True, color="#e2e5ea")
            for series_index, (name, (color, marker)) in enumerate(series, -1):
                if (mask := series_indexes == series_index).any():
                    x, y = result.embedding[mask].T
                    label = None if index else escape_control_characters(name[:30]).lstrip("_")
                    axes.scatter(x, y, s=10, c=color, marker=marker, linewidths=0.4, label=label, rasterized=True)
        figure.legend(loc="outside upper center", ncols=6, markerscale=2)
        return encode_figure(figure)
