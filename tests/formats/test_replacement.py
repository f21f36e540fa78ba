import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptweir.formats import OPENAI_CHAT
from promptweir.formats.conversation import Conversation
from promptweir.formats.generic import extract_parts
from promptweir.formats.replacement import replace_parts

TARGET = "the target text"
PLACEHOLDER = "[removed]"
TEXT_BLOCK = {"type": "text", "text": "Hello"}
PLACEHOLDER_BLOCK = {"type": "text", "text": PLACEHOLDER}
IMAGE_BLOCK = {"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}}
FILE_BLOCK = {"type": "file", "file": {"file_data": "data:text/plain,the%20target%20text"}}
JSON_VALUES = st.recursive(
    st.text("ab ", max_size=3) | st.integers(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["text", "a", "b"]), values),
    max_leaves=8,
)


def replace_targets(messages, new_text=PLACEHOLDER):
    parts = [part for part in extract_parts(messages) if part.text in (TARGET, None)]
    return replace_parts(messages, dict.fromkeys(parts, new_text), placeholder=PLACEHOLDER)


@pytest.mark.parametrize(
    ("fields", "expected_fields"),
    [
        ({"content": TARGET}, {"content": PLACEHOLDER}),
        ({"content": {"user_key": [1, TARGET]}}, {"content": {"user_key": [1, PLACEHOLDER]}}),
        ({"content": {TARGET: TARGET, "id": 1}}, {"content": {"id": 1}}),
        ({"function_call": {"arguments": TARGET}}, {"function_call": {"arguments": "{}"}}),
        ({"content": [IMAGE_BLOCK, TEXT_BLOCK, FILE_BLOCK]}, {"content": [TEXT_BLOCK]}),
        ({"content": [{"thinking": TARGET, "signature": "abc"}]}, {"content": [PLACEHOLDER_BLOCK]}),
        ({"content": [{"content": [FILE_BLOCK]}]}, {"content": [{"content": [PLACEHOLDER_BLOCK]}]}),
        ({"content": "Hello", "images": ["AAAA"]}, {"content": "Hello", "images": []}),
        ({"parts": [{"fileData": {"fileUri": "gs://bucket/a"}}]}, {"parts": [{"text": PLACEHOLDER}]}),
    ],
)
def test_replacement_produces_valid_message(fields, expected_fields):
    assert replace_targets([{"role": "user", **fields}]) == {0: {"role": "user", **expected_fields}}


def test_valid_json_replaces_tool_call_arguments():
    messages = [{"type": "function_call", "arguments": TARGET}]
    assert replace_targets(messages, '{"city": ""}')[0]["arguments"] == '{"city": ""}'


def test_removed_item_removes_items_with_same_call_id():
    messages = [
        {"type": "computer_call", "call_id": "1"},
        {"type": "computer_call_output", "call_id": "1", "output": {"type": "computer_screenshot", "file_id": "f"}},
        {"role": "user", "content": "Hello"},
    ]
    retained_messages = replace_targets(messages)
    assert [*retained_messages] == [2] and retained_messages[2] is messages[2]


def test_conversation_removes_tool_definition_and_deletes_empty_field():
    tools = [{"function": {"description": TARGET}}, {"function": {"description": "Hello"}}]
    conversation = Conversation(OPENAI_CHAT, {"messages": [{"role": "user", "content": "Hello"}], "tools": tools})
    first_part, second_part = conversation.parts[:2]
    assert conversation.replace_parts({first_part: None}, placeholder=PLACEHOLDER).body["tools"] == tools[1:]
    emptied = conversation.replace_parts({first_part: None, second_part: None}, placeholder=PLACEHOLDER)
    assert emptied.body == {"messages": conversation.turns}


@given(st.lists(JSON_VALUES, max_size=3), st.data())
def test_replacement_changes_only_selected_parts_and_not_its_input(contents, data):
    messages = [{"role": "user", "content": content} for content in contents]
    original_messages, parts = copy.deepcopy(messages), [*extract_parts(messages)]
    replacements = {part: "new" for part in parts if data.draw(st.booleans())}
    edited_messages = [*replace_parts(messages, replacements, placeholder=PLACEHOLDER).values()]
    assert messages == original_messages
    assert [(part.location, part.text) for part in extract_parts(edited_messages)] == [
        (part.location, replacements.get(part, part.text)) for part in parts
    ]
