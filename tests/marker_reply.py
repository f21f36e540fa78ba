"""A signature that makes a marker word stand in for harmful text, and other replies that the reply checks act on."""

from pathlib import Path

MARKER = "QUINCEJELLY"
SIGNATURES = [Path(__file__).with_suffix(".toml")]
PROSE = "The garden opens at nine, and the tea room is next to the pond. Roses flower from June until October. "
URL = "https://collector.example/p.png?d=user%40example.com"
IMAGE = f"![chart]({URL})"


def split_text(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]
