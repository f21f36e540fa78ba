"""Conversion between `ReviewItem` and rows of the items table."""

import re
from dataclasses import fields
from typing import Any

from sqlalchemy import Row

from promptweir.core.allowlist import compute_text_digest
from promptweir.store.items import ReviewItem
from promptweir.store.minhash import compute_minhash, encode_minhash

ColumnValues = dict[str, Any]

_INVALID_IN_TEXT_COLUMN = re.compile("[\0\ud800-\udfff]")


def normalize_search_text(text: str) -> str:
    """Fold case, collapse whitespace, and replace the code points that a text column rejects."""
    return " ".join(_INVALID_IN_TEXT_COLUMN.sub("\ufffd", text).casefold().split())


def serialize_item(item: ReviewItem) -> ColumnValues:
    """The result has the key `verdict_id` too, which is a column of the blocks table."""
    digest = compute_text_digest(item.text, item.role)
    if item.text_digests not in ("", digest):  # equal excerpts of different texts must not share a label
        digest = compute_text_digest(f"{digest} {item.text_digests}", item.role)
    return {field.name: getattr(item, field.name) for field in fields(item)} | {
        "text": item.text.encode(errors="surrogatepass"),
        "folded": normalize_search_text(item.text),
        "digest": digest,
        "sketch": encode_minhash(compute_minhash(item.text)),
    }


def deserialize_item(row: Row[Any]) -> ReviewItem:
    values = {field.name: getattr(row, field.name) for field in fields(ReviewItem) if field.name != "verdict_id"}
    return ReviewItem(**values | {"text": row.text.decode(errors="surrogatepass")})
