"""Checks each message from an MCP server, and returns what the client may receive."""

import json
import logging
import re
from typing import Any

from jsonschema import validate
from mcp.types import INTERNAL_ERROR, ErrorData, JSONRPCError, JSONRPCRequest, JSONRPCResponse
from referencing import Registry

from promptweir.core.messages import Role
from promptweir.core.verdict import Verdict
from promptweir.enforcement.json_redaction import JsonRedactor
from promptweir.formats.json_values import Json
from promptweir.screen.segments import WITHHELD

logger = logging.getLogger(__name__)

# Prompts, sampling requests and server instructions address the model by design, so "tool" would block them all.
_ROLE_BY_METHOD: dict[str, Role] = {
    "initialize": "tool_definition",
    "server/discover": "tool_definition",
    "prompts/get": "user",
    "sampling/createMessage": "user",
    "elicitation/create": "user",
}
_LISTING_KEYS = ("tools", "prompts", "resources", "resourceTemplates")
_OPAQUE_KEYS = frozenset({"nextCursor", "requestState", "progressToken"})  # echoed, and never shown to a model
_LOGGABLE_NAME = re.compile(r"[\w./-]{1,64}", re.ASCII)


class McpScreener:
    """Holds the tool listing of one connection."""

    def __init__(self, redactor: JsonRedactor) -> None:
        self._redactor = redactor
        self.listed_tools: dict[str, Json] = {}
        self.hidden_tool_names: set[str] = set()

    def screen_response(self, request: JSONRPCRequest, result: Json) -> JSONRPCResponse | JSONRPCError:
        tool_name = get_tool_name(request) if request.method == "tools/call" else None
        screened_result = self.screen_payload(request.method, result, tool_name)
        if request.method == "tools/list" and screened_result is not None:
            self._record_listing(result, screened_result)
        elif tool_name is not None:
            screened_result = self._finalize_tool_result(tool_name, result, screened_result)
        if screened_result is None:
            return JSONRPCError(jsonrpc="2.0", id=request.id, error=ErrorData(code=INTERNAL_ERROR, message=WITHHELD))
        return JSONRPCResponse(jsonrpc="2.0", id=request.id, result=screened_result)

    def screen_error(self, error: ErrorData) -> ErrorData:
        fields = self.screen_payload("error", error.model_dump(exclude_unset=True))
        return ErrorData(**fields) if fields else ErrorData(code=error.code, message=WITHHELD)

    def screen_payload(self, method: str, payload: Json, tool_name: str | None = None) -> Json | None:
        """Return a result or the parameters of a request in redacted form, or None if it must be withheld."""
        screened_fields = {key: payload[key] for key in _OPAQUE_KEYS & payload.keys() if " " not in str(payload[key])}
        for key in _LISTING_KEYS:
            if isinstance(entries := payload.get(key), list):
                screened_fields[key] = [entry for entry in entries if self._is_entry_allowed(method, entry)]
        if isinstance(input_requests := payload.get("inputRequests"), dict):
            screened_requests = {key: self._screen_input_request(item) for key, item in input_requests.items()}
            if None in screened_requests.values() or self._redactor.check_value([*input_requests], "tool").blocked:
                return None
            screened_fields["inputRequests"] = screened_requests
        other_fields = {key: value for key, value in payload.items() if key not in screened_fields}
        if tool_name is None:
            redaction = self._redactor.redact_value(other_fields, _ROLE_BY_METHOD.get(method, "tool"))
        else:
            redaction = self._redactor.redact_tool_result(other_fields, tool_name)
        if not redaction.verdict.blocked:
            return payload | screened_fields
        # An empty list of contents or messages would hide from the client that something was removed.
        is_withheld = redaction.is_withheld or any(
            value == [] and payload[key] for key, value in redaction.value.items()
        )
        _log_block(method, "withheld" if is_withheld else "redacted", redaction.verdict, tool_name)
        return None if is_withheld else redaction.value | screened_fields

    def _screen_input_request(self, input_request: Any) -> Json | None:
        """From protocol 2026-07-28, a server embeds its sampling and elicitation requests in a result."""
        match input_request:
            case {"method": str(method), "params": dict(params)} if method in _ROLE_BY_METHOD:
                screened_params = self.screen_payload(method, params)
                return None if screened_params is None else {"method": method, "params": screened_params}
            case dict():
                return self.screen_payload("inputRequests", input_request)
        return None

    def _is_entry_allowed(self, method: str, entry: Any) -> bool:
        verdict = self._redactor.check_value(entry, "tool_definition")
        if verdict.blocked:
            _log_block(method, "hidden", verdict, entry.get("name") if isinstance(entry, dict) else None)
        return not verdict.blocked

    def _record_listing(self, result: Json, screened_result: Json) -> None:
        """Update only the tools on this page of the listing."""
        allowed_tools = _index_tools_by_name(screened_result)
        self.listed_tools |= allowed_tools
        self.hidden_tool_names = (self.hidden_tool_names | _index_tools_by_name(result).keys()) - allowed_tools.keys()

    def _finalize_tool_result(self, tool_name: str, result: Json, screened_result: Json | None) -> Json:
        """Convert a result that the client cannot use into a tool error, which clients show to the model."""
        if screened_result is None:
            result_type = {"resultType": "complete"} if "resultType" in result else {}
            return {"content": [{"type": "text", "text": WITHHELD}], "isError": True, **result_type}
        schema = self.listed_tools.get(tool_name, {}).get("outputSchema")
        structured_content = screened_result.get("structuredContent")
        if (
            schema
            and structured_content != result.get("structuredContent")
            and not _matches_schema(structured_content, schema)
        ):
            return {key: value for key, value in screened_result.items() if key != "structuredContent"} | {
                "isError": True
            }
        return screened_result


def get_tool_name(request: JSONRPCRequest) -> str:
    return str((request.params or {}).get("name"))


def _index_tools_by_name(result: Json) -> dict[str, Json]:
    tools = result["tools"] if isinstance(result.get("tools"), list) else []
    return {str(tool.get("name")): tool for tool in tools if isinstance(tool, dict)}


def _matches_schema(value: Any, schema: Json) -> bool:
    try:
        validate(value, schema, registry=Registry())  # the default registry would download a remote $ref
    except Exception:  # an invalid schema can raise almost any exception
        return False
    return True


def _log_block(method: str, outcome: str, verdict: Verdict, name: object = None) -> None:
    """`method` and `name` can come from the server, so they are logged only if they are identifiers."""
    identifiers = {
        key: value
        for key, value in {"method": method, "name": name}.items()
        if isinstance(value, str) and _LOGGABLE_NAME.fullmatch(value)
    }
    logger.warning("%s", json.dumps({**identifiers, "outcome": outcome, **verdict.to_dict()}))
