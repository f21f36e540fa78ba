import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptweir import Guard
from promptweir.screen.unicode_patterns import UnicodePatternSet

PATTERNS = [
    r"\bкот\b", r"\b(?:ко|кот)\b \bто", r"к\Bо", r"\w+\W\w{2}", r"[^\W\d]{2}\b", r"[\w-]+т$", r"(?m)^т.*\b$",
    r"\Aк|т\b", r"[]\[к]\x2d?о", r"(?s)(?P<name>к).\b", r"[^\w\s]\D",
]  # fmt: skip
COMPILED_PATTERNS = UnicodePatternSet(PATTERNS)


@given(st.lists(st.sampled_from(["кот", "КО", "то", "т", " ", "-", "\n", "—", "["]), max_size=8).map("".join))
def test_matches_equal_python_unicode_matches(text):
    text += "т"  # Python's `$` also matches before a final newline
    matches = {index: re.search(pattern, text, re.IGNORECASE) for index, pattern in enumerate(PATTERNS)}
    spans = {
        index: next(COMPILED_PATTERNS.iterate_spans(index, text))
        for index in COMPILED_PATTERNS.find_matching_indexes(text)
    }
    assert spans == {index: match.span() for index, match in matches.items() if match}


@pytest.mark.parametrize(
    ("pattern", "matching_text", "expected_match", "other_text"),
    [
        (r"\bпроект\b", "что за проект у вас", "проект", "мы проектируем дом"),
        (r"\bпроект\w{1,200}", "\ud800 о ПРОЕКТАХ, да", "ПРОЕКТАХ", "что за проект у вас"),
        (r"code [\w.-]{3,64}", "the code Жар-птица", "code Жар-птица", "the code «»"),
        (r"\b\Qمشروع\E \d+", "ما هو مشروع ٤٢", "مشروع ٤٢", "ما هو المشروع ٤٢"),
        (r"\bयोजना\b", "यह योजना क्या है", "योजना", "यह परियोजना क्या है"),
        (r"\b青鸟\b", "请介绍青鸟项目", "青鸟", "请介绍青色的鸟"),
        (r"\bbluebird\b", "请介绍bluebird项目", "bluebird", "请介绍bluebirds项目"),
        (r"\bcaf\b", "un caf, déjà", "caf", "un café"),
    ],
)
def test_signature_escapes_apply_to_every_script(tmp_path, pattern, matching_text, expected_match, other_text):
    path = tmp_path / "signatures.toml"
    path.write_text(f"[[signature]]\nid = 'custom'\npattern = '{pattern}'\ncategory = 'obfuscation'", encoding="utf-8")
    guard = Guard(signatures=[path])
    assert matching_text[slice(*guard.check(matching_text).evidence[0].span)] == expected_match
    assert all(evidence.layer != "signature" for evidence in guard.check(other_text).evidence)
