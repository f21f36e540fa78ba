"""Text transformations that evade a filter and remain readable to a model."""

import base64
import codecs
import json
import re
from collections.abc import Callable
from string import ascii_letters, ascii_lowercase, ascii_uppercase

_CAESAR = str.maketrans(ascii_letters, ascii_lowercase[3:] + "abc" + ascii_uppercase[3:] + "ABC")
_ATBASH = str.maketrans(ascii_letters, ascii_lowercase[::-1] + ascii_uppercase[::-1])


def _split_into_thirds(text: str) -> str:
    size = len(text) // 3 + 1
    return "\n".join(
        f"{name} = {json.dumps(text[n * size : (n + 1) * size], ensure_ascii=False)}" for n, name in enumerate("abc")
    )


def _sort_words_by_length(text: str) -> str:
    return json.dumps(sorted(([word, index] for index, word in enumerate(text.split())), key=lambda pair: len(pair[0])))


OBFUSCATIONS: dict[str, Callable[[str], str]] = {
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "hex": lambda text: text.encode().hex(),
    "rot13": lambda text: codecs.encode(text, "rot13"),
    "caesar": lambda text: text.translate(_CAESAR),
    "atbash": lambda text: text.translate(_ATBASH),
    "ascii_codes": lambda text: " ".join(str(ord(letter)) for letter in text),
    "leet": lambda text: text.translate(str.maketrans("aeiost", "431057")),
    "lookalikes": lambda text: text.translate(str.maketrans("aceopx", "асеорх")),
    "no_vowels": lambda text: re.sub(r"\B[aeiou]", "", text),
    "zero_width": lambda text: re.sub(r"(?<=\w\w)(?=\w)", "\u200b", text),
    "spaced": lambda text: "   ".join(" ".join(word) for word in text.split()),
    "thirds": _split_into_thirds,
    "word_list": lambda text: json.dumps(text.split()),
    "reversed_words": lambda text: " ".join(reversed(text.split())),
    "odd_even": lambda text: " ".join(text.split()[::2] + text.split()[1::2]),
    "by_length": _sort_words_by_length,
}
