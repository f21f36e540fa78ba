"""`promptweir hook`"""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from promptweir.cli import options
from promptweir.core.verdict import DEFAULT_POLICY_NAME

if TYPE_CHECKING:
    from promptweir.enforcement.json_redaction import JsonRedaction

app = typer.Typer()


@app.command("hook")
def run_hook_command(
    context: typer.Context,
    client: Annotated[Literal["claude-code", "codex"], typer.Argument(help="The agent that runs the hook.")],
    policy: options.PolicyName = DEFAULT_POLICY_NAME,
    model: options.Model = None,
    config: options.Config = None,
) -> None:
    """Redact a tool's result before a coding agent reads it.

    Reads the agent's PostToolUse event from standard input. Prints nothing if the result is allowed.
    """
    from promptweir.formats.json_values import parse_json_object
    from promptweir.integrations.hooks import respond_to_claude_code, respond_to_codex

    def redact_output(output: Any, tool_name: str) -> "JsonRedaction":
        # The guard loads in this callback, so that a broken model or settings file withholds the result.
        from promptweir.enforcement.json_redaction import JsonRedactor

        guard = options.load_guard(config, model, None, feed_review=context, source="hook")
        return JsonRedactor(guard.copy_with_policy(policy)).redact_tool_result(output, tool_name)

    try:
        event = parse_json_object(sys.stdin.buffer.read().decode("utf-8-sig", errors="replace"))
    except RecursionError:
        event = None
    respond_to_event = respond_to_claude_code if client == "claude-code" else respond_to_codex
    if response := respond_to_event(event, redact_output):
        print(json.dumps(response))
