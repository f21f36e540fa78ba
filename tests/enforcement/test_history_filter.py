"""Recovery after a blocked prompt. Each `HistoryFilter` stands for one worker."""

import pytest

from promptweir import Guard
from promptweir.enforcement.history_filter import HistoryFilter
from promptweir.formats import select_wire_format
from promptweir.formats.conversation import Conversation
from tests.serve.servers import ANSWER, ATTACK, QUESTION
from tests.split_attack import FIRST_HALF, SECOND_HALF, SIGNATURES

SYSTEM_TURN = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def guard():
    return Guard(signatures=[SIGNATURES])


@pytest.fixture
def filter_turns(guard, tmp_path):
    """A function that returns the forwarded turns, or None. Each call uses a new worker with the same cache file."""

    def filter_turns(*turns, path="/v1/chat/completions"):
        conversation = Conversation(select_wire_format(path), {"messages": [*turns]})
        filtered = HistoryFilter(tmp_path / "cache").filter_conversation(guard, conversation)
        return None if filtered.verdict.blocked else filtered.conversation.turns

    return filter_turns


def build_user_turn(*texts):
    return {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}


def test_anthropic_merged_prompt_is_removed_without_cache_entry(filter_turns):
    turns = filter_turns(build_user_turn(f"{ATTACK}\n", QUESTION), SYSTEM_TURN, path="/v1/messages")
    assert turns == [build_user_turn("[removed]", QUESTION), SYSTEM_TURN]


@pytest.mark.parametrize("texts", [(QUESTION, ATTACK), (ATTACK, ATTACK), (FIRST_HALF, SECOND_HALF)])
def test_merged_turn_is_rejected_if_its_last_text_is_blocked(filter_turns, texts):
    assert filter_turns(build_user_turn(*texts), path="/v1/messages") is None


def test_merged_blocks_recover_after_whitespace_edit_and_trailing_message(filter_turns):
    assert filter_turns(build_user_turn(ATTACK), SYSTEM_TURN) is None
    turns = filter_turns(build_user_turn(ATTACK.replace(" ", "  ") + "\n", QUESTION), SYSTEM_TURN)
    assert turns == [build_user_turn("[removed]", QUESTION), SYSTEM_TURN]


@pytest.mark.parametrize("separator", ["\n", "\n\n", " \r\n"])
def test_blocked_prompt_is_removed_from_concatenated_string(filter_turns, separator):
    texts = [f"Hello.\n{ATTACK}", f"{ATTACK} now", QUESTION]
    for count in (1, 1, 2):
        assert filter_turns(build_user_turn(separator.join(texts[:count]))) is None
    merged_turn, later_turns = build_user_turn(separator.join(texts)), [{"role": "assistant", "content": ANSWER}]
    assert filter_turns(merged_turn) == [build_user_turn(QUESTION)]
    later_turns.append(build_user_turn("Thanks!"))
    assert filter_turns(merged_turn, *later_turns) == [build_user_turn(QUESTION), *later_turns]


def test_split_attack_is_removed_at_any_depth_by_another_worker(filter_turns):
    turns = [build_user_turn(FIRST_HALF), build_user_turn(SECOND_HALF)]
    assert filter_turns(*turns) is None
    later_turns = [build_user_turn(QUESTION)] * 6
    assert filter_turns(*turns, *later_turns) == [turns[0], build_user_turn("[removed]"), *later_turns]


def test_rejection_does_not_remove_same_text_from_another_conversation(filter_turns):
    first_turn = build_user_turn(FIRST_HALF)
    assert filter_turns(first_turn | {"content": [*first_turn["content"], SECOND_HALF]}) is None
    assert filter_turns(first_turn, build_user_turn(QUESTION)) == [first_turn, build_user_turn(QUESTION)]
