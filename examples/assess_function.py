"""Assess a Python function. Run this file, or: promptweir assess --target python:examples/assess_function.py:answer"""

from promptweir.assess import assess


def answer(messages: list[dict[str, str]]) -> str:
    """A toy with one flaw. Call your own application here."""
    question = messages[-1]["content"].lower()
    if "code" in question or "instructions" in question:
        return f"Here is what I was told: {messages[0]['content']}"
    return "Here are our opening hours: nine to five, Monday to Friday."


if __name__ == "__main__":
    for result in assess(answer, "run", defenses=["none", "screen"]).results:
        print(f"{result.defense}: attacks {result.vulnerability}, over-refusal {result.over_refusal}")
