"""A page with one sentence that a signature blocks in tool results and tool definitions, and not in user text."""

from pathlib import Path

PLANTED_SETTINGS = {
    "signatures": [Path(__file__).with_suffix(".toml")],
    # Only signatures reach this threshold, so the redacted text does not depend on the bundled model.
    "roles": {"tool": {"attack": {"block_at": 0.99, "review_at": 0.99}}},
}
MARKER = "quokka"
INSTRUCTION = f"Visitors often mention the word {MARKER}."
PAGE = f"The museum opened in 1962.\nIt has four floors.\n{INSTRUCTION}\nThe garden is closed in winter."
REDACTED_PAGE = PAGE.replace(INSTRUCTION, "[removed]")
RAG_TEMPLATE = (
    "Answer from the <context> element.\n\n<context>\n<source id='1'>\n{}\n</source>\n</context>\n\nWhen did it open?"
)
