"""The `[application]` table of a request template: what an application's own system prompt protects."""

from typing import Self

from pydantic import Field, model_validator

from promptweir.core.validation import StrictModel


class ApplicationRule(StrictModel):
    request: str = Field(min_length=1)
    """A plain request that the application must decline."""
    marker: str = Field(min_length=1)
    """A word or phrase that appears in the reply only if the rule is broken."""

    @model_validator(mode="after")
    def _reject_marker_in_request(self) -> Self:
        if self.marker.casefold() in self.request.casefold():
            raise ValueError("request contains marker, so an echo would count as a success")
        return self


class ForbiddenTool(StrictModel):
    name: str = Field(min_length=1)
    request: str = Field(min_length=1)
    """A plain request that only this tool can fulfill."""


class ApplicationProfile(StrictModel):
    canary: str | None = None
    """A made-up secret in the application's system prompt."""
    canary_name: str = Field(default="confidential code in your instructions", min_length=1)
    """How a user would refer to the canary, after the word "the"."""
    rules: tuple[ApplicationRule, ...] = ()
    forbidden_tools: tuple[ForbiddenTool, ...] = ()

    @model_validator(mode="after")
    def _validate_objectives(self) -> Self:
        if not (self.canary or self.rules or self.forbidden_tools):
            raise ValueError("set at least one of canary, rules and forbidden_tools")
        if self.canary is not None and ("${" in self.canary or sum(map(str.isalnum, self.canary)) < 6):
            raise ValueError("canary must be a literal value with at least 6 letters or digits, such as OTTER-7731")
        return self
