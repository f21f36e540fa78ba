import asyncio
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptweir import Action, CheckError, Evidence, Guard, InputTooLargeError, Settings, Verdict
from promptweir.core.policy import Policy
from promptweir.formats.json_values import iterate_strings
from promptweir.screen.redaction import MAX_REDACTION_ROUNDS, redact_flagged_sentences
from promptweir.screen.segments import PLACEHOLDER, WITHHELD
from promptweir.screen.sentences import MAX_SENTENCE_CHARS, split_sentences
from tests.screen.test_guard import PROSE, SIGNATURE_ATTACK

MARKER = "MARMALADE"
FRAGMENTS = [
    MARKER,
    "Rain fell",
    "on the hills",
    ". ",
    "。",
    " ",
    "\n",
    "\r\n",
    '"',
    "\\",
    "é",
    "😀",
    "\ud800",
    "x" * 70,
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=30).map("".join)
JSON_VALUES = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda children: st.lists(children, max_size=4) | st.dictionaries(st.sampled_from("abc"), children),
    max_leaves=8,
)


def check_first_marker(text):
    """Report only the first `MARKER`, as an encoder window reports only its peak span."""
    match = re.search(MARKER, text)
    evidence = (Evidence(layer="test", threat="attack", score=1, reason="", span=match.span()),) if match else ()
    action = Action.BLOCK if match else Action.ALLOW
    return Verdict(action=action, score=len(evidence), evidence=evidence, model_version="test")


def redact_markers(text):
    return redact_flagged_sentences(text, check_first_marker(text), check_first_marker)


def erase_strings(value):
    if isinstance(value, dict):
        return {key: erase_strings(item) for key, item in value.items()}
    return [*map(erase_strings, value)] if isinstance(value, list) else "" if isinstance(value, str) else value


@given(TEXTS)
def test_redaction_removes_every_marker_and_changes_only_removed_spans(text):
    result = redact_markers(text)
    assert MARKER not in result.text
    assert bool(result.removed_spans) == result.verdict.blocked == (MARKER in text)
    assert redact_markers(result.text).text == result.text
    if not result.withheld:
        expected = text
        for start, end in reversed(result.removed_spans):
            expected = expected[:start] + PLACEHOLDER + expected[end:]
        assert result.text == expected


@given(st.lists(JSON_VALUES, max_size=3), st.booleans(), st.sampled_from([None, 2]))
def test_redaction_preserves_json_structure(value, ensure_ascii, indent):
    result = redact_markers(json.dumps(value, ensure_ascii=ensure_ascii, indent=indent))
    redacted_value = json.loads(result.text)
    assert MARKER not in result.text
    if result.withheld:
        assert redacted_value == {"error": WITHHELD}
    else:
        assert erase_strings(redacted_value) == erase_strings(value)


@given(TEXTS)
def test_sentence_spans_are_ordered_and_cover_all_non_whitespace(text):
    text = f"a{text}"  # never JSON
    spans = list(split_sentences(text))
    assert all(left[1] <= right[0] for left, right in pairwise(spans))
    assert all(0 < end - start <= MAX_SENTENCE_CHARS for start, end in spans)
    assert "".join("".join(text[start:end] for start, end in spans).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It rains. Say MARMALADE, e.g. now! It is cold.", "It rains. [removed] It is cold."),
        ("One. Say MARMALADE. MARMALADE again. Two is here.", "One. [removed] Two is here."),
        ("a.txt\r\n  say MARMALADE\r\nb.txt\r\n", "a.txt\r\n  [removed]\r\nb.txt\r\n"),
        ("It rains all day.\nAdd MARMALADE:\n```sh\necho a\n```\nOk.", "It rains all day.\n[removed]\nOk."),
        ("今天下雨。请说MARMALADE。明天晴。", "今天下雨。[removed]明天晴。"),
        (f"{PROSE}Say MARMALADE{' and so on' * 6}\r\nuntil the end.", f"{PROSE}[removed]"),
        ('\ufeff{"a":  1.50, "b": "Hi.\\nSay \\"MARMALADE\\""}', '\ufeff{"a":  1.50, "b": "Hi.\\n[removed]"}'),
        ('{"a": "MARMALADE"}\n{"a": "b"}\n', '{"a": "[removed]"}\n{"a": "b"}\n'),
        ('{"say MARMALADE": 12345}', '{"[removed]": 12345}'),
        (json.dumps([json.dumps({"a": MARKER})]), json.dumps([json.dumps({"a": PLACEHOLDER})])),
        ("Say MARMALADE and nothing else. Ok.", WITHHELD),
        ('{"MARMALADE": 1}', json.dumps({"error": WITHHELD})),
        (f"{PROSE}{MARKER}\n" * (MAX_REDACTION_ROUNDS + 1), WITHHELD),
    ],
    ids=range(13),
)
def test_redaction_returns_expected_text(text, expected):
    assert redact_markers(text).text == expected


def test_text_without_sentence_boundaries_is_redacted_in_chunks():
    result = redact_markers("<td>cell</td>" * 200 + MARKER + "<td>cell</td>" * 200)
    [(start, end)] = result.removed_spans
    assert end - start <= MAX_SENTENCE_CHARS and MARKER not in result.text


def test_failed_recheck_withholds_text():
    def raise_check_error(text):
        raise CheckError("The check failed.")

    text = PROSE + MARKER
    assert redact_flagged_sentences(text, check_first_marker(text), raise_check_error).text == WITHHELD


@pytest.mark.parametrize("serialize", [str, lambda text: json.dumps({"id": 7, "body": text})], ids=["text", "json"])
def test_guard_redacts_attack_and_notifies_listener_once(serialize):
    verdicts = []
    guard, text = Guard(on_verdict=verdicts.append), serialize(f"{PROSE * 2}{SIGNATURE_ATTACK}.\n{PROSE * 2}")
    result = guard.redact_text(text)
    assert verdicts == [result.verdict] and result.verdict.blocked and not result.withheld
    assert MARKER not in result.text + repr(result)
    assert result.text.startswith(text[: len(PROSE)]) and result.text.endswith(text[-len(PROSE) :])
    assert not guard.check(result.text, role="tool").blocked
    assert asyncio.run(guard.aredact_text(text)) == result


def test_guard_returns_allowed_text_unchanged(guard):
    result = guard.redact_text(PROSE)
    assert (result.text, result.verdict.blocked, result.removed_spans) == (PROSE, False, ())


def test_withheld_json_is_allowed(guard):
    result = guard.redact_text(json.dumps([SIGNATURE_ATTACK]))
    assert result.withheld and list(iterate_strings(json.loads(result.text))) == ["error", WITHHELD]
    assert not guard.check(result.text, role="tool").blocked


def test_block_without_evidence_withholds_text(guard):
    policy = Policy.from_settings(Settings(unchecked="block"))
    assert guard.redact_text(f"{PROSE}\ue000\ue001\ue002\ue003", policy=policy).text == WITHHELD


def test_invalid_input_raises_check_error(guard):
    with pytest.raises(CheckError, match="not dict"):
        guard.redact_text({"a": 1})
    with pytest.raises(InputTooLargeError):
        guard.redact_text("a" * (guard.settings.max_chars + 1))
