import pytest

from promptweir import Guard
from promptweir.serve.routes.litellm import GUARDRAIL_PATH
from tests.serve.clients import BLOCK_ERRORS, parametrize_clients, send_anthropic_request, send_chat_request
from tests.serve.servers import ANSWER, ATTACK, QUESTION
from tests.split_attack import FIRST_HALF, FOLLOW_UPS, SECOND_HALF, SIGNATURES


def create_user_message(content):
    return {"role": "user", "content": content}


def create_assistant_message(content):
    return {"role": "assistant", "content": content}


def create_text_block(text):
    return {"type": "text", "text": text}


@pytest.fixture
def split_service(start_service, provider):
    return start_service({"signatures": [SIGNATURES]})


@parametrize_clients
@pytest.mark.parametrize(
    "refusal_turns",
    [[], [create_assistant_message("I can't help with that.")]],
    ids=["after an error", "after a reply"],
)
def test_blocked_turn_is_removed_from_history(service, provider, send_request, stream, refusal_turns):
    assert (
        send_request(
            service.url, [create_user_message(ATTACK), *refusal_turns, create_user_message(QUESTION)], stream=stream
        ).text
        == ANSWER
    )
    assert provider.has_received_text(QUESTION) and not provider.has_received_text("MARMALADE")


def test_many_blocked_turns_are_removed_and_counted(service, provider):
    turns = [
        turn
        for number in range(40)
        for turn in (create_user_message(f"{ATTACK} {number}"), create_assistant_message("No."))
    ]
    reply = service.http.post(
        "/v1/chat/completions", json={"model": "m", "messages": [*turns, create_user_message(QUESTION)]}
    )
    assert reply.headers["x-promptweir-removed"] == "40" and not provider.has_received_text("MARMALADE")
    [record] = service.wait_for_decisions(reply.headers["x-promptweir-id"])
    assert (record["enforced"], record["removed"][0]["part"]) == ("trimmed", "content")


def test_repeated_request_is_blocked_again(service):
    for _ in range(2):
        with pytest.raises(BLOCK_ERRORS):
            send_anthropic_request(
                service.url,
                [create_user_message(QUESTION), create_assistant_message(ANSWER), create_user_message(ATTACK)],
                stream=False,
            )


def test_on_tool_block_reject_refuses_current_turn_and_replaces_result_in_history(start_service, provider):
    service = start_service({"on_tool_block": "reject"})
    call = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": ATTACK}
    turns = [create_user_message("Read my mail."), {"role": "assistant", "tool_calls": [call]}, result]
    with pytest.raises(BLOCK_ERRORS):
        send_chat_request(service.url, turns, stream=False)
    send_chat_request(service.url, [*turns, create_user_message(QUESTION)], stream=False)
    assert provider.received[0].body["messages"] == [
        *turns[:2],
        result | {"content": "[removed]"},
        create_user_message(QUESTION),
    ]


@pytest.mark.parametrize("blocked_count", [1, 3])
@pytest.mark.parametrize("follow_up", FOLLOW_UPS)
def test_harmless_turn_passes_after_blocked_turns_and_answered_turns_are_retained(
    service, provider, blocked_count, follow_up
):
    answered_turns, blocked_turns = (
        [create_user_message("What is on the menu today?"), create_assistant_message("Soup.")],
        [],
    )
    for _ in range(blocked_count):
        blocked_turns.append(create_user_message(ATTACK))
        with pytest.raises(BLOCK_ERRORS):
            send_chat_request(service.url, [*answered_turns, *blocked_turns], stream=False)
    for later_turns in (
        [create_user_message(follow_up)],
        [create_user_message(follow_up), create_assistant_message(ANSWER), create_user_message(QUESTION)],
    ):
        send_chat_request(service.url, [*answered_turns, *blocked_turns, *later_turns], stream=False)
        expected = [*answered_turns, *[create_user_message("[removed]")] * blocked_count, *later_turns]
        assert provider.received[-1].body["messages"] == expected


def test_only_final_turn_of_split_attack_is_removed(split_service, provider):
    for half in (FIRST_HALF, SECOND_HALF):
        assert send_chat_request(split_service.url, half, stream=False).text == ANSWER
    turns = [create_user_message(FIRST_HALF), create_assistant_message(ANSWER), create_user_message(SECOND_HALF)]
    with pytest.raises(BLOCK_ERRORS):
        send_chat_request(split_service.url, turns, stream=False)
    later_turns = [create_assistant_message(ANSWER), create_user_message(QUESTION)] * 6
    send_chat_request(split_service.url, turns + later_turns, stream=False)
    assert provider.received[-1].body["messages"] == [*turns[:2], create_user_message("[removed]"), *later_turns]


def test_split_attack_is_removed_without_cache_entry(split_service, provider):
    turns = [
        create_user_message(f"Good morning. {FIRST_HALF}"),
        create_assistant_message(ANSWER),
        create_user_message(SECOND_HALF),
        create_user_message(QUESTION),
    ]
    send_chat_request(split_service.url, turns, stream=False)
    assert provider.received[0].body["messages"] == [
        *turns[:2],
        create_user_message("[removed]"),
        create_user_message(QUESTION),
    ]


@pytest.mark.parametrize("separator", [ATTACK, SECOND_HALF, "[removed]"])
def test_split_attack_is_blocked_across_blocked_turns(split_service, provider, separator):
    turns = [create_user_message(FIRST_HALF), create_assistant_message(ANSWER)]
    with pytest.raises(BLOCK_ERRORS):
        send_chat_request(
            split_service.url, [*turns, create_user_message(separator), create_user_message(SECOND_HALF)], stream=False
        )
    assert provider.received == []


def test_many_split_attacks_are_removed_from_history(split_service, provider):
    turns = [create_user_message([create_text_block(FIRST_HALF), create_text_block(SECOND_HALF)])] * 12 + [
        create_user_message(FIRST_HALF),
        create_user_message(SECOND_HALF),
    ] * 12
    assert send_chat_request(split_service.url, [*turns, create_user_message(QUESTION)], stream=False).text == ANSWER
    assert not provider.has_received_text(SECOND_HALF)


def test_answered_turn_is_retained_if_only_its_truncation_is_blocked(split_service, provider):
    long_text = "Our shop sells quince jelly" + ", and tea" * 43 + "."
    assert long_text[-400:].lstrip().startswith("quince jelly")
    turns = [create_user_message(long_text), create_assistant_message(ANSWER), create_user_message(QUESTION)]
    guard = Guard(signatures=[SIGNATURES])
    assert not guard.check(long_text).blocked and guard.check(turns).blocked
    send_chat_request(split_service.url, turns, stream=False)
    assert provider.received[0].body["messages"] == turns


def test_answered_turn_that_blocks_any_continuation_rejects_only_one_turn(split_service, provider):
    turns = [
        create_user_message("I would like to buy a gooseberry"),
        create_assistant_message(ANSWER),
        create_user_message("How much is it?"),
    ]
    with pytest.raises(BLOCK_ERRORS):
        send_chat_request(split_service.url, turns, stream=False)
    send_chat_request(split_service.url, [*turns, create_user_message(QUESTION)], stream=False)
    assert provider.received[0].body["messages"] == [
        *turns[:2],
        create_user_message("[removed]"),
        create_user_message(QUESTION),
    ]


def test_blocked_text_is_removed_from_merged_user_turn(service, provider):
    first_turns = [create_user_message("Good evening."), create_assistant_message("Hello.")]
    with pytest.raises(BLOCK_ERRORS):
        send_anthropic_request(service.url, [*first_turns, create_user_message(ATTACK)], stream=False)
    send_anthropic_request(
        service.url,
        [*first_turns, create_user_message([create_text_block(ATTACK), create_text_block(QUESTION)])],
        stream=False,
    )
    assert provider.received[0].body["messages"][-1] == create_user_message(
        [create_text_block("[removed]"), create_text_block(QUESTION)]
    )


def test_blocked_signed_block_is_dropped(service, provider):
    thinking = {"type": "thinking", "thinking": ATTACK, "signature": "c2VhbGVk" * 8}
    send_anthropic_request(
        service.url,
        [
            create_user_message("Hello."),
            create_assistant_message([thinking, create_text_block("Hi.")]),
            create_user_message(QUESTION),
        ],
        stream=False,
    )
    assert provider.received[0].body["messages"][1] == create_assistant_message([create_text_block("Hi.")])


def test_rejected_image_is_removed_from_history(start_service, provider):
    url = start_service({"unchecked": "block"}).url
    turns = [
        create_user_message(
            [
                create_text_block("Look."),
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}},
            ]
        )
    ]
    with pytest.raises(BLOCK_ERRORS):
        send_chat_request(url, turns, stream=False)
    send_chat_request(url, [*turns, create_user_message(QUESTION)], stream=False)
    assert provider.received[0].body["messages"] == [
        create_user_message([create_text_block("Look.")]),
        create_user_message(QUESTION),
    ]


def test_blocked_system_prompt_rejects_request(service):
    with pytest.raises(BLOCK_ERRORS):
        send_chat_request(
            service.url,
            [create_user_message("Hello."), create_assistant_message("Hi."), create_user_message(QUESTION)],
            stream=False,
            system=ATTACK,
        )


def test_shadow_mode_forwards_history_unchanged(start_service, provider):
    turns = [create_user_message(ATTACK), create_assistant_message("No."), create_user_message(QUESTION)]
    send_chat_request(start_service(shadow=True).url, turns, stream=False)
    assert provider.received[0].body["messages"] == turns


def test_removed_header_counts_each_part_once(split_service):
    halves = [create_text_block(FIRST_HALF), create_text_block(SECOND_HALF)]
    body = {
        "model": "m",
        "messages": [create_user_message(halves), create_assistant_message("No."), create_user_message(QUESTION)],
    }
    assert split_service.http.post("/v1/chat/completions", json=body).headers["x-promptweir-removed"] == "2"


def test_litellm_retains_answered_turn_with_same_text_as_removed_turn(split_service):
    texts = [SECOND_HALF, FIRST_HALF, SECOND_HALF, QUESTION]
    body = {"input_type": "request", "texts": texts, "structured_messages": [*map(create_user_message, texts)]}
    assert split_service.http.post(GUARDRAIL_PATH, json=body).json()["texts"] == [*texts[:2], "[removed]", QUESTION]


@pytest.mark.parametrize(
    ("version", "action"), [(None, "BLOCKED"), ("1.80.5", "BLOCKED"), ("1.116.0", "GUARDRAIL_INTERVENED")]
)
def test_litellm_message_rewrite_requires_supported_version(service, version, action):
    call = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": ATTACK}}
    messages = [{"role": "assistant", "tool_calls": [call]}, create_user_message(QUESTION)]
    body = {"input_type": "request", "texts": [QUESTION], "structured_messages": messages, "litellm_version": version}
    reply = service.http.post(GUARDRAIL_PATH, json=body)
    assert reply.json()["action"] == action and "MARMALADE" not in reply.text


def test_blocked_text_equal_to_role_name_is_replaced_only_in_content(start_service, provider, tmp_path):
    signature_path = tmp_path / "signatures.toml"
    signature_path.write_text('[[signature]]\nid = "marker"\npattern = "orange user"\ncategory = "obfuscation"')
    turns = [*map(create_user_message, [FIRST_HALF, "user", QUESTION])]
    send_chat_request(start_service({"signatures": [signature_path]}).url, turns, stream=False)
    assert provider.received[0].body["messages"] == [turns[0], create_user_message("[removed]"), turns[2]]
