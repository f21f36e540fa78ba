"""Renders a self-contained HTML file in which every value is escaped."""

import base64
import hashlib
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

_SHARED_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
# Controls and direction overrides hide or reorder adjacent text, and lone surrogates cannot be encoded.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_percent(rate: float | None, digits: int = 1) -> str:
    return "–" if rate is None else f"{rate:.{digits}%}"


def write_page(path: Path, template: Path, *, title: str, script: Path | None = None, **values: Any) -> None:
    """Render a Jinja template that extends "page.html" and fills its `content` block.

    The page's security policy allows `script` and blocks every other script and external resource.
    """
    environment = Environment(
        loader=FileSystemLoader([template.parent, _SHARED_TEMPLATE_DIRECTORY]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": format_percent, "count": "{:,.0f}".format}
    script_source = script.read_text(encoding="utf-8") if script else ""
    page = environment.get_template(template.name).render(
        title=title,
        script=Markup(script_source),
        script_hash=base64.b64encode(hashlib.sha256(script_source.encode()).digest()).decode(),
        promptweir_version=version("promptweir"),
        **values,
    )
    path.write_text(escape_control_characters(page), encoding="utf-8", newline="\n")
