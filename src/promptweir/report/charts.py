"""Matplotlib figures as inline images, without pyplot's global state."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b7280", "#000000")
"""Based on the Okabe-Ito palette, which is distinguishable with color blindness."""


@contextmanager
def create_figure(width_in: float = 9, height_in: float = 4) -> Iterator[Figure]:
    """Yield a figure in the report style. Draw on it and call `encode_figure` inside the block."""
    style = rc_context(
        {
            "axes.prop_cycle": cycler(color=COLORS),
            "axes.axisbelow": True,
            "axes.edgecolor": "#9ca3af",
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titlesize": 11,
            "font.size": 10,
            "grid.color": "#e5e7eb",
            "legend.frameon": False,
            "svg.fonttype": "none",  # the browser has fonts for more scripts than matplotlib does
            "svg.hashsalt": "promptweir",  # the same data gives the same bytes
            "text.parse_math": False,  # a $ in a label is a dollar sign
        }
    )
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield Figure(figsize=(width_in, height_in), layout="constrained")


def encode_figure(figure: Figure) -> str:
    """Return a data URI for an `<img>`, in which an SVG cannot run scripts. Use `rasterized=True` for dense plots."""
    image = io.BytesIO()
    figure.savefig(image, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
