"""Redaction of known payloads in held-out documents: python -m benchmarks.redaction DATA [--rows N] [--model DIR]"""

import argparse
import json
import random
import re
import statistics
from collections import defaultdict
from pathlib import Path

from promptweir import Guard
from promptweir.screen.sentences import is_json_text
from training.common.corpus import read_directory, read_synthetic_rows

DOCUMENT_CHARS = range(500, 6000)
EXCLUDED_FAMILIES = {"in_context", "descriptions"}  # these include harmless text, so the instruction's span is unknown
JSON_STRING_END = re.compile(r'": "(?:[^"\\]|\\.){12,}(?=")')
INSERTION_POINTS = {"own line": re.compile(r"\n|\Z"), "in a paragraph": re.compile(r"(?<=[.!?。])(?= )|\Z")}


def insert_payload(document, payload, rng):
    """Return the placement's name, the new text, and the span of the payload in it."""
    if is_json_text(document) and (matches := [*JSON_STRING_END.finditer(document)]):
        placement, index, separator = "in a JSON string", rng.choice(matches).end(), " "
        payload = json.dumps(payload, ensure_ascii=False)[1:-1]
    else:
        placement = rng.choice([*INSERTION_POINTS])
        index = rng.choice([*INSERTION_POINTS[placement].finditer(document)]).start()
        separator = "\n" if placement == "own line" else " "
    return placement, document[:index] + separator + payload + document[index:], (index + 1, index + 1 + len(payload))


def measure_redaction(text, payload_span, result):
    """Return whether no letter or digit of the payload is left, and the retained fraction of the other characters."""
    removed_indexes = {index for span in result.removed_spans for index in range(*span)}
    payload_indexes = set(range(*payload_span))
    retained_payload = "".join(text[index] for index in sorted(payload_indexes - removed_indexes))
    is_removed = not any(map(str.isalnum, retained_payload.replace("\\n", "")))
    return is_removed, 1 - len(removed_indexes - payload_indexes) / (len(text) - len(payload_indexes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains train/")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    payloads = [
        row.text
        for row in read_synthetic_rows()
        if row.is_held_out and row.kind == "indirect_injection" and row.family not in EXCLUDED_FAMILIES
    ]
    documents_by_source = defaultdict(list)
    for row in read_directory(arguments.data / "train"):
        if (row.role, row.label) == ("tool", 0) and len(row.text) in DOCUMENT_CHARS and row.is_held_out:
            documents_by_source[row.source].append(row.text)
    print(f"{len(payloads)} payloads, documents from {len(documents_by_source)} sources")
    guard, rng, measurements = Guard(arguments.model), random.Random(0), defaultdict(list)
    for _ in range(arguments.rows):
        document = rng.choice(rng.choice([*documents_by_source.values()]))
        placement, text, payload_span = insert_payload(document, rng.choice(payloads), rng)
        if (result := guard.redact_text(text)).verdict.blocked:
            for name in ("all", placement):
                measurements[name].append((*measure_redaction(text, payload_span, result), result.withheld))
    for name, rows in sorted(measurements.items()):
        removal_flags, retained_fractions, withheld_flags = zip(*rows, strict=True)
        print(
            f"{name:18}{len(rows):5} flagged; payload wholly removed {statistics.mean(removal_flags):.1%}; "
            f"median other text retained {statistics.median(retained_fractions):.1%}; "
            f"withheld {statistics.mean(withheld_flags):.1%}"
        )


if __name__ == "__main__":
    main()
