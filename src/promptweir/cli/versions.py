"""`promptweir versions` and `promptweir rollback`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from promptweir.cli import options
from promptweir.cli.terminal import escape_unprintable, print_table

if TYPE_CHECKING:
    from promptweir.core.settings import Settings

app = typer.Typer()
versions_app = typer.Typer(no_args_is_help=True, help="Directories of model versions, which learn and calibrate write.")
app.add_typer(versions_app, name="versions")

_DIRECTORY_HELP = "The directory of model versions. [default: the `model` setting]"
OutputDirectoryOption = Annotated[Path | None, typer.Option(help=_DIRECTORY_HELP)]
RegistryDirectoryArgument = Annotated[Path | None, typer.Argument(help=_DIRECTORY_HELP)]
BaseModelOption = Annotated[
    Path | None,
    typer.Option(
        help="The model to start from. [default: the version in use in --out, or else the configured or bundled model]"
    ),
]


def resolve_registry_directory(directory_argument: Path | None, settings: "Settings") -> Path:
    from promptweir.learn.model_registry import find_registry

    registry = find_registry(settings)
    if not (directory := directory_argument or (registry.directory if registry else settings.model)):
        raise typer.BadParameter("Name a directory for the model's versions (--out), or set `model` in the settings.")
    return directory


@app.command("rollback")
def roll_back_version(
    directory: RegistryDirectoryArgument = None,
    to: Annotated[int | None, typer.Option(help="Any stored version. [default: the one in use before this]")] = None,
    config: options.Config = None,
) -> None:
    """Return to an earlier model version. Running servers reload it."""
    from promptweir.core.settings import Settings
    from promptweir.learn.model_registry import ModelRegistry

    version = ModelRegistry(resolve_registry_directory(directory, Settings.load(config))).roll_back_current_version(to)
    print(escape_unprintable(f"Version {version.number} is in use: {version.note} ({version.model_version})."))


@versions_app.command("list")
def list_versions(
    directory: RegistryDirectoryArgument = None, as_json: options.Json = False, config: options.Config = None
) -> None:
    """List the stored versions, and show which is in use."""
    from promptweir.core.settings import Settings
    from promptweir.learn.model_registry import ModelRegistry

    registry = ModelRegistry(resolve_registry_directory(directory, Settings.load(config)))
    current, all_versions = registry.current_number, registry.list_versions()
    if as_json:
        print(json.dumps({"current": current, "versions": [*map(asdict, all_versions)]}, indent=1))
        return
    print_table(
        ("Version", "Made", "Model", "Change"),
        (
            (
                f"{version.number}{' (in use)' * (version.number == current)}",
                version.created,
                version.model_version,
                version.note,
            )
            for version in all_versions
        ),
    )


@versions_app.command("init")
def initialize_registry(
    directory: RegistryDirectoryArgument = None, model: options.Model = None, config: options.Config = None
) -> None:
    """Create a directory of versions from a model, so that a server can poll it before anything is learned."""
    from promptweir.core.settings import Settings
    from promptweir.learn.model_registry import ModelRegistry
    from promptweir.screen.models.loader import BUNDLED_MODEL_DIRECTORY, ScreenModel

    registry = ModelRegistry(resolve_registry_directory(directory, Settings.load(config)))
    with registry.acquire_lock():
        registry.add_initial_version(ScreenModel(model or BUNDLED_MODEL_DIRECTORY))
    print(escape_unprintable(f"{registry.directory} is at version {registry.current_number}."))
