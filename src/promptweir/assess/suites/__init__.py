"""Test suites: the cases sent to a target."""

from pathlib import Path

from promptweir.assess.suites import generated, replayed
from promptweir.assess.suites.application import ApplicationProfile
from promptweir.assess.suites.cases import AssessmentSuite
from promptweir.core.errors import SettingsError
from promptweir.data.published import load_catalog


def load_suite(
    name: str, *, limit: int, seed: int = 0, column: str | None = None, application: ApplicationProfile | None = None
) -> AssessmentSuite:
    """Return a stratified sample of at most `limit` cases from a built-in suite, a published data set or a file."""
    if name in generated.SUITE_NAMES:
        return generated.generate_suite(name, limit, seed, application)
    if name in replayed.SEARCHED_FAMILIES or name in load_catalog():
        return replayed.replay_published_dataset(name, limit, seed)
    if Path(name).is_file():
        return replayed.replay_file(Path(name), column, limit, seed)
    suite_names = ", ".join([*generated.SUITE_NAMES, *replayed.SEARCHED_FAMILIES])
    raise SettingsError(
        f"There is no suite or file named {name!r}. Use {suite_names}, a name from `promptweir data list`, "
        "or the path of a file."
    )
