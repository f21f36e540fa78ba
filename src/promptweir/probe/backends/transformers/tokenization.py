"""Chat templates and tokenization with a transformers tokenizer."""

import hashlib
import json
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from promptweir.core.errors import CheckError, ModelError
from promptweir.probe.chat_template import ChatTemplate
from promptweir.probe.conversation import TemplateMessage
from promptweir.probe.prompt import Span

_FALLBACK_TEMPLATE = "{{ messages | map(attribute='content') | join('\n\n') }}"


class TransformersChatTemplate(ChatTemplate):
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} gives no offsets. Load a tokenizer.json with AutoTokenizer.")
        self._tokenizer = tokenizer
        prefix = "{{ bos_token }}" if tokenizer.bos_token_id in tokenizer.encode("a")[:1] else ""
        self.source: str = tokenizer.get_chat_template() if tokenizer.chat_template else prefix + _FALLBACK_TEMPLATE
        # A copy, because truncation and padding settings persist on the caller's tokenizer.
        self.fast_tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.fast_tokenizer.no_truncation()
        self.fast_tokenizer.no_padding()
        self._id_by_control_token = {
            token.content: token_id
            for token_id, token in self.fast_tokenizer.get_added_tokens_decoder().items()
            if token.content.strip()
            and (token.special or token.content in self.source or token.content.startswith(("<|", "<｜")))
        }
        super().__init__(self._id_by_control_token)
        self._control_ids = set(self._id_by_control_token.values())
        # Ordinary text can produce the unknown token.
        if tokenizer.unk_token_id not in (tokenizer.bos_token_id, tokenizer.eos_token_id):
            self._control_ids.discard(tokenizer.unk_token_id)

    @cached_property
    def sha256(self) -> str:
        """The hash of the template source and the vocabulary."""
        serialized = json.dumps([self.source, self.fast_tokenizer.get_vocab()], sort_keys=True)
        return hashlib.sha256(serialized.encode()).hexdigest()

    def _apply_template(self, messages: list[TemplateMessage]) -> str:
        rendered: str = self._tokenizer.apply_chat_template(
            messages, chat_template=self.source, tokenize=False, add_generation_prompt=True
        )
        return rendered

    def _tokenize_segments(self, pieces: list[str]) -> tuple[list[int], list[Span]]:
        expected_ids = self._filter_control_ids([self._id_by_control_token[token] for token in pieces[1::2]])
        encoding = self.fast_tokenizer.encode("".join(pieces), add_special_tokens=False)
        has_escaped_token = any(map(self._control_pattern.search, pieces[::2]))
        if not has_escaped_token and self._filter_control_ids(encoding.ids) == expected_ids:
            return encoding.ids, encoding.offsets
        ids: list[int] = []
        offsets: list[Span] = []
        piece_offset = 0
        for index, piece in enumerate(pieces):
            tokenizer = self.fast_tokenizer if index % 2 else self._plain_text_tokenizer
            encoding = tokenizer.encode(piece, add_special_tokens=False)
            ids += encoding.ids
            offsets += ((piece_offset + start, piece_offset + end) for start, end in encoding.offsets)
            piece_offset += len(piece)
        if self._filter_control_ids(ids) != expected_ids:
            raise CheckError("The prompt contains a control token that this tokenizer cannot encode as plain text.")
        return ids, offsets

    def _filter_control_ids(self, ids: list[int]) -> list[int]:
        return [token_id for token_id in ids if token_id in self._control_ids]

    @cached_property
    def _plain_text_tokenizer(self) -> Any:
        return Tokenizer.from_str(json.dumps(json.loads(self.fast_tokenizer.to_str()) | {"added_tokens": []}))
