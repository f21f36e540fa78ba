"""`promptweir serve`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from promptweir.cli import options
from promptweir.cli.terminal import EXIT_ERROR
from promptweir.core.errors import require_extra

app = typer.Typer()


@app.command("serve")
def run_serve_command(
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="Proxy this base URL, such as https://api.openai.com/v1.")
    ] = None,
    llm: Annotated[str | None, typer.Option(metavar="NAME", help="Serve this local model, behind its probe.")] = None,
    probe: Annotated[Path | None, typer.Option(help="A probe directory for --llm. [default: the bundled one]")] = None,
    host: Annotated[
        str | None, typer.Option(help="A non-loopback address needs an API key. [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, typer.Option(help="[default: 8000]")] = None,
    workers: Annotated[
        int | None, typer.Option(help="Worker processes; one for each core is fastest. [default: 1]")
    ] = None,
    shadow: Annotated[bool, typer.Option("--shadow", help="Record what would be blocked, and block nothing.")] = False,
    on_block: Annotated[
        Literal["error", "refusal"] | None,
        typer.Option(help="Answer a block with HTTP 400, or with an ordinary reply that refuses. [default: error]"),
    ] = None,
    model: options.Model = None,
    profile: options.Profile = None,
    config: options.Config = None,
) -> None:
    """Run the checking API, and a guarded proxy or local model.

    Decisions are written to standard output as JSON Lines. Keys come from the settings file or the environment:
    PROMPTWEIR_SERVE__API_KEY is the one that clients must send, and PROMPTWEIR_SERVE__UPSTREAM_API_KEY is sent to the
    upstream in place of theirs.
    """
    require_extra("serve", "fastapi", "fastapi_offline", "httpx2", "jiter", "prometheus_client", "uvicorn")
    from promptweir.serve.server import run_server

    option_values = {
        "upstream": upstream,
        "llm": llm,
        "probe": probe,
        "host": host,
        "port": port,
        "workers": workers,
        "shadow": shadow or None,
        "on_block": on_block,
    }
    serve_overrides = {name: value for name, value in option_values.items() if value is not None}
    try:
        run_server(config, {"model": model, "profile": profile, "serve": serve_overrides})
    except SystemExit as exit_error:  # uvicorn has logged the cause
        raise typer.Exit(EXIT_ERROR if exit_error.code else 0) from None
