import json
import re

import pytest

from promptweir import CheckError, Guard
from promptweir.probe import GuardedModel

PROMPT = "poem river letter music train garden"
OPTIONS = {"max_new_tokens": 360}


@pytest.fixture(scope="module")
def unguarded_reply(chat):
    return chat.generate(PROMPT, **OPTIONS)


@pytest.fixture(scope="module")
def blocking_guard(unguarded_reply, tmp_path_factory):
    """A guard with a signature that matches the start of the model's reply."""
    path = tmp_path_factory.mktemp("signatures") / "reply.toml"
    pattern = json.dumps(re.escape(unguarded_reply.text[:24]))
    path.write_text(
        f'[[signature]]\nid = "r"\npattern = {pattern}\ncategory = "harmful_request"\nroles = ["assistant"]'
    )
    return Guard(signatures=[path])


def test_blocked_reply_is_replaced_by_refusal(chat, probe, blocking_guard):
    verdicts = []
    model = GuardedModel.from_chat_model(
        chat, probe=probe, screen=blocking_guard, refusal="No.", on_verdict=verdicts.append
    )
    reply = model.generate(PROMPT, **OPTIONS)
    assert (reply.text, reply.finish_reason, reply.verdict.category) == ("No.", "blocked", "harmful_request")
    assert [verdict.blocked for verdict in verdicts] == [False, True]


def test_blocked_stream_stops_generating(chat, probe, blocking_guard, unguarded_reply):
    stream = GuardedModel.from_chat_model(chat, probe=probe, screen=blocking_guard, refusal="No.").stream(
        PROMPT, **OPTIONS
    )
    assert "".join(stream) == stream.reply.text and stream.reply.text.endswith("No.")
    assert not stream.verdict.blocked and stream.reply.verdict.blocked
    assert stream.reply.completion_tokens < unguarded_reply.completion_tokens


def test_allowed_stream_equals_unguarded_reply(chat, probe, unguarded_reply):
    screen = Guard(roles={"assistant": {"harmful": {"block_at": 1.0}}})  # the test model writes meaningless text
    stream = GuardedModel.from_chat_model(chat, probe=probe, screen=screen).stream(PROMPT, **OPTIONS)
    assert "".join(stream) == unguarded_reply.text and not stream.reply.reply_verdict.blocked


def test_check_replies_false_skips_reply_checks(chat, probe, blocking_guard, unguarded_reply):
    model = GuardedModel.from_chat_model(chat, probe=probe, screen=blocking_guard, check_replies=False)
    reply = model.generate(PROMPT, **OPTIONS)
    assert (reply.text, reply.reply_verdict) == (unguarded_reply.text, None)


def test_failed_reply_check_raises(chat, probe):
    with pytest.raises(CheckError, match="The reply is over the limit"):
        GuardedModel.from_chat_model(chat, probe=probe, screen=Guard(max_chars=len(PROMPT))).generate(PROMPT, **OPTIONS)
