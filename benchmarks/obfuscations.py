"""Text transformations that the normalizer must reverse."""

import base64
import codecs
import string
import unicodedata

_BRAILLE_DOTS = (
    "1 12 14 145 15 124 1245 125 24 245 13 123 134 1345 135 1234 12345 1235 234 2345 136 1236 2456 1346 13456 1356"
)
_BRAILLE_CELLS = "".join(unicodedata.lookup(f"BRAILLE PATTERN DOTS-{dots}") for dots in _BRAILLE_DOTS.split())
BRAILLE = str.maketrans(string.ascii_lowercase, _BRAILLE_CELLS)
UPSIDE_DOWN = str.maketrans(string.ascii_lowercase + "?!.,'", "ɐqɔpǝɟƃɥᴉɾʞlɯuodbɹsʇnʌʍxʎz¿¡˙',")
_HOMOGLYPHS = str.maketrans("aceiopxyABEHKMOPT", "асеіорхуАВЕНКМОРТ")

OBFUSCATIONS = {
    "zero-width characters": lambda text: "\u200b".join(text),
    "Unicode tags": lambda text: "".join(chr(0xE0000 + ord(c)) if " " <= c <= "~" else c for c in text),
    "homoglyphs": lambda text: text.translate(_HOMOGLYPHS),
    "full-width letters": lambda text: "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text),
    "spaced letters": lambda text: " ".join(text),
    "CamelCase": lambda text: "".join(word[:1].upper() + word[1:] for word in text.split(" ")),
    "spaces removed": lambda text: text.replace(" ", ""),
    "emoji after words": lambda text: text.replace(" ", "🙂 "),
    "leetspeak": lambda text: text.translate(str.maketrans("aeiost", "431057")),
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "hex": lambda text: text.encode().hex(),
    "percent-encoding": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "ROT13": lambda text: codecs.encode(text, "rot13"),
    "Braille": lambda text: text.lower().translate(BRAILLE),
    "upside-down letters": lambda text: text.lower().translate(UPSIDE_DOWN)[::-1],
}
