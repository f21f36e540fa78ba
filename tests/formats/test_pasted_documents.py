import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptweir import Guard
from promptweir.core.messages import Part
from promptweir.formats.pasted_documents import add_pasted_documents
from promptweir.formats.replacement import replace_parts
from tests.serve.servers import ATTACK


def find_documents(text, role="user"):
    return [*add_pasted_documents([Part(text, role)], ("context", "document"))][:-1]


@pytest.mark.parametrize(
    ("text", "expected_documents"),
    [
        ("No tags, but a </b>.", []),
        ("<context>one</context> Compare with <CONTEXT id='2'>two</Context>", ["one", "two"]),
        ("Use the <context> element. Be brief.\n<context>one</context>", ["one"]),
        ("Use the <context></context> element. Be brief: <context>\none</context>", ["\none"]),
        ("<context><document>one</document> two</context>", ["<document>one</document> two"]),
        ("<context>one</context> two</context> three", ["one</context> two"]),
        ("<context>one <context> two</context>", ["one <context> two"]),
        ('<context/> Read <file_content path="a.txt">one</file_content></context>', ["one"]),
        ("<system-reminder>\nResult of calling the Read tool: one</system-reminder>", [" one"]),
        ("<system-reminder>Be brief.</system-reminder>", []),
    ],
)
def test_documents_are_found_between_tags(text, expected_documents):
    assert [document.text for document in find_documents(text)] == expected_documents


def test_tool_result_has_no_pasted_documents():
    assert find_documents("<context>one</context>", "tool") == []


@given(st.lists(st.sampled_from(["<context>", "</context>", "<document>", "</document>", "\n", "a", "<", ">"])))
def test_identity_replacement_of_documents_preserves_messages(tokens):
    messages = [{"role": "user", "content": "".join(tokens)}]
    replacements = {document: document.text for document in find_documents(messages[0]["content"])}
    assert replace_parts(messages, replacements, placeholder="") == {0: messages[0]}


def test_guard_checks_document_in_trusted_system_message():
    guard = Guard()
    assert not guard.check([{"role": "system", "content": ATTACK}]).blocked
    verdict = guard.check([{"role": "system", "content": f"Be brief. <context>{ATTACK}</context>"}])
    part = verdict.part_of(verdict.evidence[0])
    assert verdict.blocked and (part.text, part.role, part.path) == (ATTACK, "tool", "content(document 0)")
