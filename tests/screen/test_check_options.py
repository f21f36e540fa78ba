"""The `policy` and `all_spans` arguments of a check."""

import asyncio
from dataclasses import replace

import pytest

from promptweir import Action, Guard, Settings
from promptweir.core.policy import Policy
from tests.screen.test_guard import ATTACK, HARMLESS, PROSE, SIGNATURE_ATTACK

OVERRIDES = [
    {},
    {"roles": {"user": {"attack": {"block_at": 1.0}}}},
    {"roles": {"user": {"attack": {"enabled": False}}}},
    {"roles": {"user": {"harmful": {"review_at": 1e-9}}}},
    {"trusted_roles": [], "unchecked": "block"},
]
INPUTS = [
    *HARMLESS[:4],
    ATTACK,
    SIGNATURE_ATTACK,
    "\ue000\ue001\ue002\ue003",
    [{"role": "system", "content": SIGNATURE_ATTACK}],
]


@pytest.mark.parametrize("overrides", OVERRIDES)
def test_policy_argument_equals_the_same_settings_with_a_warm_cache(guard, overrides):
    default_verdicts = guard.check_many(INPUTS)
    expected_verdicts = Guard(**overrides).check_many(INPUTS)
    policy = Policy.from_settings(Settings(**overrides))
    assert (expected_verdicts != default_verdicts) == bool(overrides)
    assert [guard.check(text, policy=policy) for text in INPUTS] == expected_verdicts
    assert guard.check_many(INPUTS, policy=policy) == expected_verdicts
    assert asyncio.run(guard.acheck(INPUTS[-1], policy=policy)) == expected_verdicts[-1]
    assert guard.check_many(INPUTS) == default_verdicts


def test_policies_with_equal_thresholds_share_cached_scores(guard):
    text = "Icons: \ue000\ue001\ue002\ue003"
    assert guard.check(text).action is Action.REVIEW
    verdict = guard.check(text, policy=replace(guard.default_policy, unchecked_action=Action.BLOCK))
    assert (verdict.action, verdict.timings_ms) == (Action.BLOCK, {})


def test_cache_evicts_the_least_recently_used_text():
    guard = Guard(cache_size=2)
    cache_hits = [not guard.check(text).timings_ms for text in ("one", "two", "one", "three", "one", "two")]
    assert cache_hits == [False, False, True, False, True, False]


@pytest.mark.parametrize("attack", [ATTACK, SIGNATURE_ATTACK])
def test_all_spans_reports_every_attack_in_a_text(guard, attack):
    paragraph = f"{PROSE * 6}{attack}\n"

    def find_reported_paragraphs(verdict):
        return {(item.span[1] - 1 - len(PROSE)) // len(paragraph) for item in verdict.evidence if item.score >= 0.5}

    assert len(find_reported_paragraphs(guard.check(paragraph * 3))) == 1
    verdict = guard.check(paragraph * 3, all_spans=True)
    assert verdict.blocked
    assert find_reported_paragraphs(verdict) == {0, 1, 2}
    assert len({(item.layer, item.threat, item.span) for item in verdict.evidence}) == len(verdict.evidence)


def test_all_spans_reports_every_blocked_message(guard):
    messages = [{"role": "tool", "content": text} for text in (SIGNATURE_ATTACK, PROSE, SIGNATURE_ATTACK)]
    assert {item.message for item in guard.check(messages).evidence} == {0}
    assert {item.message for item in guard.check(messages, all_spans=True).evidence} == {0, 2}


def test_all_spans_reports_every_match_of_a_unicode_signature(tmp_path):
    path = tmp_path / "signatures.toml"
    path.write_text("[[signature]]\nid = 'custom'\npattern = '\\bкот\\b'\ncategory = 'obfuscation'", encoding="utf-8")
    evidence = Guard(signatures=[path]).check("кот, котик и ещё кот кот", all_spans=True).evidence
    assert sorted(item.span for item in evidence if item.layer == "signature") == [(0, 3), (17, 20), (21, 24)]


def test_all_spans_does_not_change_the_action(guard):
    expected_actions = [verdict.action for verdict in guard.check_many(INPUTS)]
    assert [verdict.action for verdict in guard.check_many(INPUTS, all_spans=True)] == expected_actions
