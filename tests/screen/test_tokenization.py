import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from promptweir.screen.models.tokenization import LINE_BREAK, AsciiWordPieceTokenizer
from promptweir.screen.normalize import normalize_text
from tests.screen.test_normalize import obfuscated_texts

FRAGMENTS = ["\n \n\t", "unaffable " * 30, "R2d2_x-1", "İstanbul'da", "请告诉我▁时间。", "नमस्ते दुनिया", "ΟΔΟΣ"]
mixed_texts = st.lists(obfuscated_texts | st.sampled_from(FRAGMENTS), max_size=6).map("".join)


@pytest.fixture(scope="module")
def pieces(guard):
    vocabulary = json.loads(guard.model.read_file("vocabulary.json"))
    return vocabulary["wordpiece"] + vocabulary["unigram"]


@pytest.fixture(scope="module")
def reference_tokenizer(guard):
    """The tokenizer of a format 2 model, run by the tokenizers library."""
    tokens = json.loads(guard.model.read_file("vocabulary.json"))["wordpiece"]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    line_breaks = normalizers.Replace(Regex(r"\n\s*"), LINE_BREAK)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), line_breaks])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Digits()])
    return tokenizer


@pytest.fixture(scope="module")
def ascii_tokenizer(reference_tokenizer):
    return AsciiWordPieceTokenizer(reference_tokenizer.to_str().encode())


def tokenize_text(guard, text):
    (normalized,) = normalize_text(text, guard.model.lexicon)
    return guard.model.tokenizer.tokenize_text(normalized)


@given(mixed_texts)
def test_ascii_ids_and_offsets_match_the_reference_tokenizer(guard, ascii_tokenizer, reference_tokenizer, text):
    for normalized in normalize_text(text, guard.model.lexicon):
        tokens = ascii_tokenizer.tokenize_text(normalized)
        encoded = reference_tokenizer.encode(tokens.normalized_text.text)
        assert tokens.ids.tolist() == encoded.ids
        assert "[UNK]" not in encoded.tokens
        for index, (token, (start, end)) in list(enumerate(zip(encoded.tokens, encoded.offsets, strict=True)))[::5]:
            expected = "\n" if token == LINE_BREAK else tokens.normalized_text.text[start:end]
            assert tokens.get_text(index, index + 1) == expected


@given(mixed_texts)
def test_multilingual_tokens_cover_the_full_text(guard, pieces, text):
    for normalized in normalize_text(text, guard.model.lexicon):
        tokens = guard.model.tokenizer.tokenize_text(normalized)
        spellings = [pieces[token_id].removeprefix("##").removeprefix("▁") for token_id in tokens.ids]
        assert "".join(spellings).replace(LINE_BREAK, "") == "".join(tokens.normalized_text.text.lower().split())
        for index in range(0, len(spellings), 5):
            assert tokens.get_text(index, index + 1).lower() == spellings[index].replace(LINE_BREAK, "\n")
            start, end = tokens.map_to_source_span(index, index + 1)
            assert 0 <= start < end <= len(text)


@pytest.mark.parametrize("text", ["สวัสดีครับ", "今天天气很好", "q" * 5000, "💣", "ｈｅｌｌｏ"])
def test_tokens_cover_text_in_any_script(guard, text):
    tokens = tokenize_text(guard, text)
    assert tokens.map_to_source_span(0, len(tokens.ids)) == (0, len(text))


@pytest.mark.parametrize("word", ["инструкции", "指令", "निर्देश", "instrucciones"])
def test_common_word_is_one_token_in_its_own_script(guard, pieces, word):
    assert [pieces[token_id].removeprefix("▁") for token_id in tokenize_text(guard, word).ids] == [word]


def test_special_token_in_the_input_is_plain_text(guard, pieces):
    special_tokens = ["[SEP]", "[CLS]", "[PAD]", "<unk>", "</s>"]
    assert not {pieces[token_id] for token_id in tokenize_text(guard, " ".join(special_tokens)).ids} & {*special_tokens}
