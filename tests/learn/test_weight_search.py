import numpy as np

from promptweir import Category
from promptweir.learn.weight_search import search_weights
from promptweir.screen.category_features import FEATURES, CategoryModel


def test_search_recovers_the_generating_weights(tmp_path):
    rows = [dict(zip(FEATURES, values, strict=True)) for values in np.random.default_rng(0).random((300, 9)).tolist()]
    labels = [Category.ROLE_IMPERSONATION if 0.7 * row["R"] + 0.3 * row["EV"] >= 0.65 else None for row in rows]
    (tmp_path / "weights.toml").write_text(search_weights(rows, labels).to_toml())
    fitted = CategoryModel.from_file(tmp_path / "weights.toml").categories[Category.ROLE_IMPERSONATION]
    assert (fitted.weights, fitted.threshold) == ({"R": 0.7, "EV": 0.3}, 0.65)
