"""The package's exception classes. Messages name the remedy and never quote a prompt."""

from importlib.util import find_spec


class PromptweirError(Exception):
    """The base class of promptweir's exceptions."""


class CheckError(PromptweirError):
    """The input could not be checked. Treat it as blocked."""


class InputTooLargeError(CheckError):
    """The input exceeds a documented limit on size, nesting or computation."""


class ModelError(PromptweirError):
    """A stored model is missing, corrupt, or of a different format or version than requested."""


class SettingsError(PromptweirError):
    """A setting or a configuration file is invalid."""


class DataError(PromptweirError):
    """A file cannot be read, or its structure is ambiguous."""


class RequestFormatError(PromptweirError):
    """A request body is invalid for its wire format, or is ambiguous."""


class MissingExtraError(PromptweirError, ImportError):
    """An optional dependency is not installed."""


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # the parent package of a dotted name is missing
        return False


def require_extra(extra: str, *modules: str) -> None:
    if missing_modules := [module for module in modules if not _is_installed(module)]:
        raise MissingExtraError(
            f'This needs {", ".join(missing_modules)}. In promptweir\'s source directory, run: pip install ".[{extra}]"'
        )
