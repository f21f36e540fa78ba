"""Options that several commands share."""

from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from promptweir.data.ray_executor import LOCAL_ADDRESS
from promptweir.data.readers.file_reader import InputFormat

if TYPE_CHECKING:
    from promptweir.screen.guard import Guard

Column = Annotated[str | None, typer.Option(help="The column or field that holds the prompt. [default: text]")]
FileFormat = Annotated[InputFormat | None, typer.Option(help="[default: from the file's name]", case_sensitive=False)]
Encoding = Annotated[str | None, typer.Option(help="Such as cp1252. [default: UTF-8]")]
Role = Annotated[
    Literal["user", "tool", "tool_definition", "assistant", "system"] | None,
    typer.Option(help="Use tool for documents and tool results. [default: each row's role column, or user]"),
]
Model = Annotated[Path | None, typer.Option(help="A model directory. [default: the bundled model]")]
Profile = Annotated[
    Literal["default", "published"] | None, typer.Option(help="published is the paper's detector, for comparison.")
]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings. [default: $PROMPTWEIR_CONFIG]")]
PolicyName = Annotated[str, typer.Option(metavar="NAME", help="Apply this [policies.NAME] table of the settings.")]
Ray = Annotated[
    str | None,
    typer.Option(metavar="[ADDRESS]", help="Run on the Ray cluster at this address, or on a new one on this machine."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class RayOptionCommand(typer.core.TyperCommand):
    """Makes the value of `--ray` optional, which Typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = pairwise([*args, "-"])
        expanded_args = [
            f"--ray={LOCAL_ADDRESS}" if argument == "--ray" and next_argument.startswith("-") else argument
            for argument, next_argument in pairs
        ]
        return super().parse_args(ctx, expanded_args)


def load_guard(
    config: Path | None,
    model: Path | None,
    profile: str | None,
    *,
    feed_review: typer.Context | None = None,
    source: str = "scan",
) -> "Guard":
    """With `feed_review`, record verdicts in the configured review queue until that command's context closes."""
    from promptweir.core.settings import Settings
    from promptweir.screen.guard import Guard
    from promptweir.store import open_recorder

    settings = Settings.load(config, model=model, profile=profile)
    recorder = feed_review.with_resource(open_recorder(settings, source=source)) if feed_review else None
    guard = Guard(settings=settings, on_verdict=recorder)
    if recorder:
        recorder.load_allowlist(guard)
    return guard
