"""Write docs/api.md from the docstrings of the public API.

The source is parsed and not imported, so no optional dependency is needed.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

REPOSITORY_ROOT = Path(__file__).parent.parent
OUTPUT_PATH = REPOSITORY_ROOT / "docs" / "api.md"
MAX_SIGNATURE_WIDTH = 100

PUBLIC_API: dict[str, tuple[str, ...] | None] = {
    "promptweir": None,
    "promptweir.core.messages": ("Part",),
    "promptweir.screen.redaction": ("RedactionResult",),
    "promptweir.screen.replies.streams": ("ReplyStream", "AsyncReplyStream"),
    "promptweir.integrations.langchain": ("GuardMiddleware",),
    "promptweir.integrations.openai_agents": (
        "input_guardrail",
        "tool_output_guardrail",
        "session_input_callback",
    ),
    "promptweir.integrations.openai_agents_model": ("ReplyCheckedModel",),
    "promptweir.serve.app": ("create_app",),
    "promptweir.probe": None,
    "promptweir.assess": None,
    "promptweir.data.published": ("read_set",),
    "promptweir.learn.adapt": ("learn",),
    "promptweir.learn.lessons": ("Example",),
    "promptweir.store": None,
    "promptweir.store.queue": ("ReviewQueue",),
    "promptweir.store.items": ("ReviewItem",),
    "promptweir.store.recorder": ("VerdictRecorder",),
    "promptweir.store.teaching": ("learn_from_queue",),
}
"""Module -> its public names. None selects the module's `__all__`."""

PUBLIC_MEMBERS = {
    "Guard": (
        "model_version",
        "check",
        "acheck",
        "check_many",
        "redact_text",
        "aredact_text",
        "check_reply",
        "acheck_reply",
        "redact_reply",
        "check_reply_stream",
        "acheck_reply_stream",
    ),
    "ReplyStream": ("verdict", "withheld", "close"),
    "AsyncReplyStream": ("verdict", "withheld", "aclose"),
    "Settings": ("load",),
    "Verdict": ("blocked", "part_of", "to_dict"),
    "ChatModel": ("from_pretrained", "generate", "generate_many", "stream"),
    "GuardedModel": ("from_pretrained", "check", "check_many", "generate", "generate_many", "stream"),
    "Probe": ("load", "save"),
    "Stream": ("verdict", "reply", "close"),
    "Summary": ("to_dict",),
    "ReviewQueue": ("next", "label"),
    "VerdictRecorder": ("dropped", "flush", "close"),
}
"""Class -> its public methods, properties and instance attributes. Fields and enum values are always public."""

HEADER = """\
# API reference

This page is generated from the docstrings by `python scripts/generate_api_reference.py`. Names that are neither listed
here nor shown in a guide are internal. The keys of `Settings` are described in [Settings](settings.md).
"""


def render_reference() -> str:
    package = griffe.load("promptweir", search_paths=[REPOSITORY_ROOT / "src"], allow_inspection=False)
    blocks = [HEADER.strip()]
    for module_name, names in PUBLIC_API.items():
        module = package.modules_collection[module_name]
        blocks += [f"## `{module_name}`", get_docstring(module)]
        for name in names or map(str, module.exports):
            member = module.members[name]
            blocks += render_definition(member.final_target if member.is_alias else member, f"### `{name}`")
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_definition(definition: griffe.Object, heading: str) -> Iterator[str]:
    """Yield the Markdown blocks for a function, a constant, or a class with its public members."""
    yield heading
    yield f"```text\n{format_declaration(definition)}\n```"
    yield get_docstring(definition)
    if not definition.is_class:
        return
    members = [member for member in definition.members.values() if is_data_field(member)]
    members += [definition.all_members[name] for name in PUBLIC_MEMBERS.get(definition.name, ())]
    yield "\n".join(format_attribute(member) for member in members if member.is_attribute)
    for method in members:
        if method.is_function:
            yield from render_definition(method, f"#### `{definition.name}.{method.name}`")


def is_data_field(member: griffe.Object) -> bool:
    """Whether `member` is an enum value, or a field of a dataclass or Pydantic model."""
    if not member.is_attribute or member.name.startswith("_") or "property" in member.labels:
        return False
    if any(str(base).endswith("Enum") for owner in (member.parent, *member.parent.mro()) for base in owner.bases):
        return True
    return member.annotation is not None and not member.name.isupper() and not has_explicit_constructor(member.parent)


def has_explicit_constructor(definition: griffe.Class) -> bool:
    return "__init__" in definition.members and "dataclass" not in definition.labels


def format_declaration(definition: griffe.Object) -> str:
    if definition.is_attribute:
        return f"{definition.name} = {definition.value}"
    if definition.is_function:
        keyword = "async def" if "async" in definition.labels else "def"
        return_type = f" -> {definition.returns}" if definition.returns else ""
        return format_signature(f"{keyword} {definition.name}", definition.parameters, return_type)
    if has_explicit_constructor(definition):
        return format_signature(f"class {definition.name}", definition.members["__init__"].parameters)
    public_bases = [str(base) for base in definition.bases if not str(base).startswith("_")]
    return f"class {definition.name}({', '.join(public_bases)})" if public_bases else f"class {definition.name}"


def format_signature(prefix: str, parameters: griffe.Parameters, suffix: str = "") -> str:
    entries: list[str] = []
    for parameter in parameters:
        if parameter.name in ("self", "cls"):
            continue
        stars = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
        if parameter.kind.name == "keyword_only" and not any(entry.startswith("*") for entry in entries):
            entries.append("*")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default is not None and not stars else ""
        entries.append(f"{stars}{parameter.name}{annotation}{default}")
    if len(single_line := f"{prefix}({', '.join(entries)}){suffix}") <= MAX_SIGNATURE_WIDTH:
        return single_line
    return "\n".join([f"{prefix}(", *(f"    {entry}," for entry in entries), f"){suffix}"])


def format_attribute(attribute: griffe.Attribute) -> str:
    declaration = f"{attribute.name}: {attribute.annotation}" if attribute.annotation else attribute.name
    description = re.sub(r"\s+", " ", get_docstring(attribute))
    return f"- `{declaration}`. {description}" if description else f"- `{declaration}`"


def get_docstring(definition: griffe.Object) -> str:
    return definition.docstring.value if definition.docstring else ""


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
