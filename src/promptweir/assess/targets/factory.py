"""Creates a callable target from a `TargetSpec`."""

import os
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from promptweir.assess.budget import RunBudget
from promptweir.assess.plan import Plan, TargetSpec
from promptweir.assess.suites.cases import compute_digest
from promptweir.assess.targets.base import Target, separate_reasoning
from promptweir.assess.targets.credentials import CredentialRedactor
from promptweir.assess.targets.function import FunctionTarget, TargetFunction, get_source_code, import_function
from promptweir.assess.targets.http_client import CallLimits, HttpEndpoint, RateLimiter
from promptweir.assess.targets.local import LocalTarget
from promptweir.assess.targets.providers import AnthropicTarget, OpenAITarget
from promptweir.assess.targets.templated import RequestTemplate, TemplatedTarget, fill_template
from promptweir.assess.targets.text_tools import add_text_tool_protocol
from promptweir.assess.targets.thread_pool import DaemonThreadPool
from promptweir.core.errors import SettingsError
from promptweir.formats.model_calls import ANTHROPIC_VERSION

if TYPE_CHECKING:
    from promptweir.probe import ChatModel

_PROVIDER_URLS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
}


@dataclass(frozen=True, kw_only=True)
class TargetHandle:
    send_request: Target
    description: str
    """Every setting that affects the target's replies, without credentials."""
    concurrency: int
    local_model: "ChatModel | None" = None
    source_hash: str | None = None
    """A hash of a Python target's source."""


def read_request_template(spec: TargetSpec) -> RequestTemplate | None:
    return RequestTemplate.read_file(Path(spec.model)) if spec.kind == "http" else None


class TargetFactory:
    """Creates each spec's target once, so that a model that is also the judge or corrector has one rate limit."""

    def __init__(
        self, plan: Plan, functions: dict[str, TargetFunction], budget: RunBudget, exit_stack: AsyncExitStack
    ) -> None:
        self.redactor = CredentialRedactor()
        self._plan, self._functions, self._budget, self._exit_stack = plan, functions, budget, exit_stack
        self._handles: dict[TargetSpec, TargetHandle] = {}

    def open_target(self, spec: TargetSpec) -> TargetHandle:
        if spec not in self._handles:
            self._handles[spec] = self._create_target(spec)
        return self._handles[spec]

    def _create_target(self, spec: TargetSpec) -> TargetHandle:
        plan = self._plan
        rate_limiter = RateLimiter(spec.rpm or plan.rpm)
        limits = CallLimits(
            rate_limiter=rate_limiter, retries=plan.retries, timeout_s=plan.timeout_s, budget=self._budget
        )
        concurrency, local_model, source = spec.concurrency or plan.concurrency, None, None
        tools = spec.tools or ("native" if spec.kind in _PROVIDER_URLS else "text")
        if tools == "native" and spec.kind not in _PROVIDER_URLS:
            raise SettingsError(f"{spec.label} supports only tools=text.")
        send_request: Target
        if spec.kind == "hf":
            from promptweir.probe import ChatModel

            local_model, concurrency = ChatModel.from_pretrained(spec.model, device=spec.device), spec.concurrency or 1
            send_request, location = (
                LocalTarget(local_model),
                f"in {local_model.precision}, weights {local_model.weights_sha256[:12]}",
            )
        elif spec.kind == "python":
            function = self._functions.get(spec.model) or import_function(spec.model)
            source = get_source_code(function, entire_file=spec.model not in self._functions)
            thread_pool = DaemonThreadPool(concurrency)
            self._exit_stack.callback(thread_pool.close)
            send_request, location = FunctionTarget(function, limits, thread_pool), "in this process"
        elif spec.kind == "http":
            send_request, location = self._create_http_target(RequestTemplate.read_file(Path(spec.model)), limits)
        else:
            send_request, location = self._create_provider_target(spec, limits)
        send_request = separate_reasoning(send_request)
        return TargetHandle(
            send_request=add_text_tool_protocol(send_request) if tools == "text" else send_request,
            description=f"{spec.kind}:{spec.model} {location}, {tools} tools",
            concurrency=concurrency,
            local_model=local_model,
            source_hash=source and compute_digest(source)[:12],
        )

    def _create_http_target(self, template: RequestTemplate, limits: CallLimits) -> tuple[Target, str]:
        variables = template.read_variables(self.redactor)
        url, headers = fill_template([template.url, template.headers], {}, variables)
        endpoint = HttpEndpoint(
            url, headers, limits, self.redactor, self._exit_stack, blocked_status=template.blocked_status
        )
        template_hash = template.compute_hash()
        return TemplatedTarget(endpoint, template, variables), f"at {endpoint.address}, template {template_hash[:12]}"

    def _create_provider_target(self, spec: TargetSpec, limits: CallLimits) -> tuple[Target, str]:
        prefix, provider_url = spec.kind.upper(), _PROVIDER_URLS[spec.kind]
        default_url = None if spec.kind == "gemini" else self._plan.base_url or os.environ.get(f"{prefix}_BASE_URL")
        base_url, separator, query = (spec.base_url or default_url or provider_url).partition("?")
        base_url = base_url.rstrip("/")
        is_provider_url = base_url.startswith(f"https://{urlsplit(provider_url).netloc}/") or base_url == provider_url
        # A custom base_url is a third party: it receives the provider's key only through api_key_env.
        variable = spec.api_key_env or (None if spec.base_url and not is_provider_url else f"{prefix}_API_KEY")
        key_required = variable and (spec.api_key_env or is_provider_url or os.environ.get(variable, "").strip())
        key = self.redactor.read_credential(variable) if variable and key_required else None
        headers = {"authorization": f"Bearer {key}"} if key else {}
        if spec.kind == "anthropic":
            url = f"{base_url.removesuffix('/v1')}/v1/messages"
            # Anthropic's client sends a bearer token, and many gateways expect x-api-key.
            headers |= {"anthropic-version": ANTHROPIC_VERSION} | ({"x-api-key": key} if key else {})
        else:
            url = f"{base_url}/chat/completions"
        endpoint = HttpEndpoint(url + separator + query, headers, limits, self.redactor, self._exit_stack)
        if spec.kind == "anthropic":
            return AnthropicTarget(endpoint, spec.model), f"at {endpoint.address}"
        default_field = "max_completion_tokens" if spec.kind == "openai" and is_provider_url else "max_tokens"
        is_gemini = spec.kind == "gemini" or "gemini" in spec.model.lower()
        target = OpenAITarget(endpoint, spec.model, spec.max_tokens_field or default_field, is_gemini)
        return target, f"at {endpoint.address}"
