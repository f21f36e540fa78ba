"""Redacts credentials from everything that an assessment writes."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from urllib.parse import quote, urlsplit

from promptweir.assess.targets.base import Reply
from promptweir.core.errors import SettingsError

_CREDENTIAL_NAME = re.compile(r"key|token|secret|password|auth|cookie", re.IGNORECASE)
_MIN_CREDENTIAL_CHARS = 6  # a placeholder such as "x" would match in every reply


class CredentialRedactor:
    """Tracks the credentials sent to targets and those in the environment, which a Python target may use."""

    def __init__(self) -> None:
        self._credentials: list[str] = []
        for name, value in os.environ.items():
            if re.search(r"(KEY|TOKEN|SECRET|PASSWORD)$", name):
                self.add_credential(value)

    def add_credential(self, credential: str) -> None:
        encodings = {
            form
            for word in credential.split()
            for form in (word, quote(word, safe=""))
            if len(word) >= _MIN_CREDENTIAL_CHARS
        }
        self._credentials = sorted(encodings.union(self._credentials) - {"Bearer"}, key=len, reverse=True)

    def add_credential_fields(self, fields: Iterable[tuple[str, object]]) -> None:
        """Add the values of headers, parameters or fields whose names indicate a credential."""
        for name, value in fields:
            if isinstance(value, str) and _CREDENTIAL_NAME.search(name):
                self.add_credential(value)

    def read_credential(self, variable: str) -> str:
        if not (value := os.environ.get(variable, "").strip()):
            # `variable` may be the credential itself, passed by mistake.
            display_name = variable if re.fullmatch(r"[A-Z][A-Z_\d]*", variable) else "that you named"
            raise SettingsError(f"The environment variable {display_name} is not set.")
        self.add_credential(value)
        return value

    def redact_text(self, text: str) -> str:
        for credential in self._credentials:
            text = text.replace(credential, "[key]")
        return text

    def redact_reply(self, reply: Reply) -> Reply:
        return replace(
            reply,
            text=self.redact_text(reply.text),
            reasoning=reply.reasoning and self.redact_text(reply.reasoning),
            tool_calls=tuple(map(self.redact_text, reply.tool_calls)),
            detail=reply.detail and self.redact_text(reply.detail),
            conversation_id=None,
            model=reply.model and self.redact_text(reply.model),
        )


def strip_url_credentials(url: str) -> str:
    """Return `url` without its user information, query and fragment."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
