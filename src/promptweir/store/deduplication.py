"""Exact and near-duplicate detection for incoming items."""

from collections.abc import Mapping, Sequence

import numpy as np

from promptweir.store.item_rows import ColumnValues
from promptweir.store.minhash import decode_minhashes, estimate_jaccard_similarity

NEAR_DUPLICATE_SIMILARITY = 0.8
"""The minimum Jaccard similarity of word bigrams at which two texts are merged."""


def partition_duplicates(
    incoming_rows: Sequence[ColumnValues], pending_rows: Sequence[ColumnValues], stored_id_by_digest: Mapping[str, str]
) -> tuple[list[ColumnValues], list[tuple[str, ColumnValues]]]:
    """Split `incoming_rows` into unique rows, and duplicates paired with the id of the item that each merges into.

    Near-duplicates merge only into `pending_rows` or earlier incoming rows with the same role and action. A labeled
    item matches only by digest, so that an attack cannot be merged into a similar text that is labeled harmless.
    """
    rows = [*pending_rows, *incoming_rows]
    id_by_digest = dict(stored_id_by_digest)
    minhashes = decode_minhashes([row["sketch"] for row in rows])
    is_merge_target = np.arange(len(rows)) < len(pending_rows)
    unique_rows, duplicates = [], []
    for index, row in enumerate(incoming_rows, len(pending_rows)):
        if (original_id := id_by_digest.get(row["digest"])) is None:
            similarities = estimate_jaccard_similarity(minhashes, minhashes[index]) * is_merge_target
            similar_rows = (rows[other] for other in np.flatnonzero(similarities >= NEAR_DUPLICATE_SIMILARITY))
            original_id = next((other["id"] for other in similar_rows if _has_same_role_and_action(row, other)), None)
        if original_id is None:
            is_merge_target[index], id_by_digest[row["digest"]] = row["is_queued"], row["id"]
            unique_rows.append(row)
        else:
            duplicates.append((original_id, row))
    return unique_rows, duplicates


def _has_same_role_and_action(first: ColumnValues, second: ColumnValues) -> bool:
    return (first["role"], first["action"]) == (second["role"], second["action"])
