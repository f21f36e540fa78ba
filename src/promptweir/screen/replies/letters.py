"""The normalization under which secrets are compared with a reply."""

import re
import unicodedata

_JSON_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\[nrt]")
_NON_ALPHANUMERIC = re.compile(r"[\W_]+")


def extract_letters(text: str) -> str:
    """Return the case-folded letters and digits of `text`, so that spacing, markup and JSON escapes hide no match."""
    text = _JSON_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else "", text)
    return _NON_ALPHANUMERIC.sub("", unicodedata.normalize("NFKD", text).casefold())
