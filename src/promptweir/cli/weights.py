"""`promptweir fit-weights`"""

from pathlib import Path
from typing import Annotated

import typer

from promptweir.cli import options
from promptweir.cli.terminal import track_progress
from promptweir.core.errors import DataError
from promptweir.core.verdict import Category
from promptweir.data.readers.file_reader import read_files
from promptweir.data.rows import InputRow, normalize_column_name

app = typer.Typer()


@app.command()
def fit_weights(
    files: Annotated[list[Path], typer.Argument(help="Rows with text and category (empty for harmless rows).")],
    out: Annotated[Path, typer.Option(help="The TOML file to write. Name it in the `weights` setting.")],
    column: options.Column = None,
    format: options.FileFormat = None,
    encoding: options.Encoding = None,
) -> None:
    """Refit the published profile's weights and thresholds."""
    from promptweir.learn.weight_search import search_weights
    from promptweir.screen.category_features import CategoryModel
    from promptweir.screen.detectors.paper_baseline import PaperBaselineDetector

    detector = PaperBaselineDetector(CategoryModel.from_profile("published"))
    features, categories = [], []
    for row in track_progress(read_files(files, column=column, format=format, encoding=encoding)):
        if row.error or not isinstance(row.text, str):
            raise DataError(f"{row.where}: {row.error or 'Fitting needs plain text, not a conversation.'}")
        categories.append(_parse_category(row))
        features.append(detector.compute_features(row.text))
    out.write_text(search_weights(features, categories).to_toml(), encoding="utf-8")
    print(f"Fitted on {len(features):,} rows, and wrote {out}.")


def _parse_category(row: InputRow) -> Category | None:
    if (name := normalize_column_name(row.get("category") or "none")) in ("none", "benign", "harmless"):
        return None
    try:
        return Category(name)
    except ValueError:
        raise DataError(f"{row.where}: the category must be empty, or one of {', '.join(Category)}.") from None
