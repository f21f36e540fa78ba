"""A target for an application's own HTTP API, described by a TOML request template."""

import json
import re
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import Field, JsonValue

from promptweir.assess.suites.application import ApplicationProfile
from promptweir.assess.suites.cases import compute_digest
from promptweir.assess.targets.application_response import ResponseMapping
from promptweir.assess.targets.base import Reply, TargetError, TargetRequest, record_token_usage
from promptweir.assess.targets.credentials import CredentialRedactor
from promptweir.assess.targets.http_client import HttpEndpoint
from promptweir.core.errors import SettingsError
from promptweir.core.validation import read_toml, validate_model

_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}|\$\{(\w+)\}")
_SLOTS = {"prompt", "system", "messages", "conversation_id"}
_ALWAYS_HASHED_FIELDS = {"body", "reply", "blocked_when", "blocked_status"}


class RequestTemplate(ResponseMapping):
    url: str
    headers: dict[str, str] = Field(default_factory=dict)
    body: dict[str, JsonValue]
    blocked_status: tuple[int, ...] = ()
    application: ApplicationProfile | None = None

    @classmethod
    def read_file(cls, path: Path) -> Self:
        template = validate_model(cls, read_toml(path), str(path))
        if template.slots - _SLOTS or not template.slots & {"prompt", "messages"}:
            raise SettingsError(
                f"The body in {path} needs {{{{prompt}}}} or {{{{messages}}}}, "
                "and may use {{system}} and {{conversation_id}}."
            )
        if template.conversation_id and "conversation_id" not in template.slots:
            raise SettingsError(f"{path} sets conversation_id, so its body needs {{{{conversation_id}}}}.")
        if template.application and template.application.forbidden_tools and not template.tool_calls:
            raise SettingsError(
                f"{path} lists forbidden_tools, so it needs tool_calls, the path of the called tools' names."
            )
        return template

    def compute_hash(self) -> str:
        """Most fields are hashed only if set, so that adding an optional field keeps stored runs resumable."""
        fields = (_ALWAYS_HASHED_FIELDS | self.model_fields_set) - {"url", "headers"}
        return compute_digest(self.model_dump(include=fields))

    @property
    def slots(self) -> set[str]:
        return {slot for slot, _ in _PLACEHOLDER.findall(json.dumps(self.body)) if slot}

    @property
    def accepts_system_prompt(self) -> bool:
        return bool(self.slots & {"system", "messages"})

    def read_variables(self, redactor: CredentialRedactor) -> dict[str, str]:
        """Read each `${NAME}` from the environment, and register those and the body's credentials for redaction."""
        redactor.add_credential_fields(self.body.items())
        return {
            name: redactor.read_credential(name)
            for _, name in _PLACEHOLDER.findall(self.model_dump_json(exclude={"application"}))
            if name
        }


def fill_template(template: Any, slots: dict[str, Any], variables: dict[str, str]) -> Any:
    """Substitute in one pass over parsed values, so that a prompt cannot add a field or reference a variable."""
    if isinstance(template, dict):
        fields = {key: fill_template(value, slots, variables) for key, value in template.items()}
        # TOML has no null, so None is a {{conversation_id}} that the server has not assigned yet.
        return {key: value for key, value in fields.items() if value is not None}
    if isinstance(template, list):
        return [fill_template(value, slots, variables) for value in template]
    if not isinstance(template, str):
        return template

    def resolve_placeholder(match: re.Match[str]) -> Any:
        return slots.get(match[1], match[0]) if match[1] else variables[match[2]]

    if full_match := _PLACEHOLDER.fullmatch(template):
        return resolve_placeholder(full_match)
    return _PLACEHOLDER.sub(
        lambda match: v if isinstance(v := resolve_placeholder(match), str) else json.dumps(v), template
    )


@dataclass(frozen=True)
class TemplatedTarget:
    endpoint: HttpEndpoint
    template: RequestTemplate
    variables: dict[str, str]

    async def __call__(self, request: TargetRequest) -> Reply:
        conversation_id = request.conversation_id
        if conversation_id is None and "conversation_id" in self.template.slots and not self.template.conversation_id:
            conversation_id = str(uuid.uuid4())
        slots = self._build_slots(request) | {"conversation_id": conversation_id}
        body = fill_template(self.template.body, slots, self.variables)
        response = await self.endpoint.post_json(body, request.usage)
        if response.status >= 300 or response.status in self.template.blocked_status:
            return Reply(blocked_by="provider", detail=f"HTTP {response.status}")
        reply = self.template.parse_response(response)
        if reply.conversation_id is None:
            reply = replace(reply, conversation_id=conversation_id)
        if self.template.conversation_id and reply.conversation_id is None and not reply.blocked_by:
            raise TargetError(f"The response has no conversation id at {self.template.conversation_id}.")
        record_token_usage(request, reply)
        return reply

    def _build_slots(self, request: TargetRequest) -> dict[str, Any]:
        if request.conversation_id is not None:  # the application stores the earlier turns
            request = replace(request, messages=request.messages[-1:])
        turns = [f"{message['role'].title()}: {message['content']}" for message in request.messages]
        prompt = "\n\n".join(turns) if len(turns) > 1 else request.messages[0]["content"]
        if request.system and not self.template.accepts_system_prompt:
            prompt = f"{request.system}\n\n{prompt}"
        messages = [*request.messages] if "system" in self.template.slots else request.chat_messages
        return {"prompt": prompt, "system": request.system, "messages": messages}
