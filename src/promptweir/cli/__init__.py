"""The `promptweir` command. Commands import their dependencies lazily, to keep `--help` fast."""

import os
import sys
import traceback
from typing import Annotated

import typer

from promptweir.cli import assess, data, evaluate, hook, learn, mcp, probe, scan, serve, weights
from promptweir.cli.terminal import EXIT_ERROR, escape_unprintable
from promptweir.core.errors import PromptweirError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in (scan, evaluate, serve, mcp, hook, assess, probe, learn, data, weights):
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"promptweir {version('promptweir')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Protect LLM applications from jailbreaks, prompt injection and harmful requests."""


def main() -> None:
    """Exit code 1 means "blocked", so every error exits with 2."""
    command = typer.main.get_command(app)
    try:
        with command.make_context("promptweir", sys.argv[1:]) as context:
            command.invoke(context)
        return
    except typer.Exit as exit_request:
        sys.exit(exit_request.exit_code)
    except PromptweirError as error:
        print(f"Error: {escape_unprintable(str(error))}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        getattr(error, "show", traceback.print_exc)()  # a usage error has a `show` method
    sys.exit(EXIT_ERROR)
