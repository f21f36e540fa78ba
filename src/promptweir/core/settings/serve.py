"""The `[serve]` table."""

import re
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr, model_validator

from promptweir.core.validation import CommaSeparatedTuple, StrictModel

DEFAULT_REFUSAL = "I'm sorry, but I can't help with that."
MIN_KEY_CHARS = 16
MIN_CANARY_LETTERS = 8


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _validate_url(url: str) -> str:
    try:
        parsed = urlsplit(url)
        port = parsed.port
    except ValueError:  # its message quotes a substring of the URL, which may be a password
        raise ValueError("the host or port is not valid. Percent-encode any / # or ? in a password") from None
    if parsed.scheme not in ("http", "https") or not parsed.hostname or port == 0:
        raise ValueError("give a URL that starts with http:// or https://")
    return url


def _validate_secret_url(url: SecretStr) -> SecretStr:
    return SecretStr(_validate_url(url.get_secret_value()))


def _validate_base_url(url: str) -> str:
    if set(url) & set("?#@"):
        raise ValueError("give a base URL such as https://api.openai.com/v1, with no query or password")
    return _validate_url(url).rstrip("/")


def _validate_api_key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("a key is printable ASCII, with no spaces")
    return key


def _validate_canary(canary: SecretStr) -> SecretStr:
    if sum(map(str.isalnum, canary.get_secret_value())) < MIN_CANARY_LETTERS:
        raise ValueError(f"a canary needs {MIN_CANARY_LETTERS} letters or digits, or ordinary replies will contain it")
    return canary


ApiKey = Annotated[SecretStr, AfterValidator(_validate_api_key)]
RoutePattern = Annotated[
    str, Field(pattern=r"^(GET|POST|PUT|PATCH|DELETE) /(v1|v1beta|v1alpha|openai|api)(/([\w.-]+|\*)(:\w+)?)+$")
]


class ServeSettings(StrictModel):
    PATH_FIELDS: ClassVar[tuple[str, ...]] = ("probe", "decision_log")

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65_535)
    workers: PositiveInt = 1
    api_key: CommaSeparatedTuple[ApiKey] = ()
    """A list, so that a key can be rotated without downtime."""
    allowed_hosts: CommaSeparatedTuple[str] = ()
    allowed_origins: CommaSeparatedTuple[Annotated[str, AfterValidator(_validate_base_url)]] = ()
    shadow: bool = False

    upstream: Annotated[str, AfterValidator(_validate_base_url)] | None = None
    upstream_api_key: ApiKey | None = None
    upstream_timeout_s: PositiveFloat = 600
    open_routes: CommaSeparatedTuple[RoutePattern] = ()
    trusted_fields: CommaSeparatedTuple[str] = ()
    llm: str | None = None
    probe: Path | None = None
    on_block: Literal["error", "refusal"] = "error"
    refusal: str = Field(default=DEFAULT_REFUSAL, min_length=1)

    canaries: CommaSeparatedTuple[Annotated[SecretStr, AfterValidator(_validate_canary)]] = ()
    plant_canary: bool = False
    leak_letters: NonNegativeInt = 160
    quotable_tags: CommaSeparatedTuple[Annotated[str, Field(pattern=r"^[\w-]+$")]] = (
        "context",
        "document",
        "documents",
        "quotable",
        "search_results",
        "sources",
    )

    max_body_bytes: PositiveInt = 16 * 2**20
    max_batch: PositiveInt = 1_000
    max_queue: PositiveInt = 256
    max_requests_per_s: PositiveFloat = 2_000
    body_timeout_s: PositiveFloat = 30
    shutdown_timeout_s: PositiveInt = 30

    decision_log: Path | None = None
    alert_webhook: Annotated[SecretStr, AfterValidator(_validate_secret_url)] | None = None
    otlp_endpoint: Annotated[str, AfterValidator(_validate_base_url)] | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.upstream and self.llm:
            raise ValueError("choose upstream or llm, not both")
        if self.probe and not self.llm:
            raise ValueError("probe needs llm, the model that it was fitted to")
        if 0 < self.leak_letters < 30:
            raise ValueError("leak_letters under 30 would stop ordinary replies; 0 disables the check")
        return self
