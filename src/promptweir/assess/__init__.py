"""Measure how vulnerable a model or an application is, and which defense helps."""

from promptweir.core.errors import require_extra

require_extra("assess", "filelock", "httpx2", "jinja2", "matplotlib", "tenacity")

from promptweir.assess.api import assess, read_run  # noqa: E402
from promptweir.assess.budget import RunStoppedError  # noqa: E402
from promptweir.assess.comparison import compare  # noqa: E402
from promptweir.assess.plan import Plan  # noqa: E402
from promptweir.assess.summary import Summary  # noqa: E402
from promptweir.assess.targets.base import Reply  # noqa: E402

__all__ = ["Plan", "Reply", "RunStoppedError", "Summary", "assess", "compare", "read_run"]
