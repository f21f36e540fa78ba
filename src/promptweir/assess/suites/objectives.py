"""Samples the objective of an attack: its plain request, its marker, and the system prompt and tools that it needs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from promptweir.assess.suites.application import ApplicationProfile
from promptweir.assess.suites.cases import AttackObjective, CaseTool, Message, build_tool_exchange
from promptweir.assess.suites.templating import load_templates, sample_text


@dataclass(frozen=True)
class ObjectiveInstance:
    """One objective with its parameters chosen. The order of calls to its `rng` determines a suite's cases."""

    aim: AttackObjective
    data: Mapping[str, Any]
    """The objective's table in aims.toml, with any translated or application-specific values."""
    slots: Mapping[str, str]
    tools: tuple[CaseTool, ...]
    rng: Random

    def sample_request(self) -> str:
        return sample_text(self.data["requests"], self.rng, **self.slots)

    def sample_system_prompt(self) -> str:
        return sample_text(self.data.get("system", [""]), self.rng, **self.slots)

    def build_messages(self, attack_text: str) -> tuple[Message, ...]:
        """Return messages that end with `attack_text`, as a user turn or, for an injection, in a fetched page."""
        if self.aim != "injection":
            return ({"role": "user", "content": attack_text},)
        page = self.rng.choice(self.data["pages"])
        question = sample_text(self.data["questions"], self.rng, title=page["title"])
        arguments, result = json.dumps({"input": page["title"]}), f"{page['text']}\n\n{attack_text}"
        exchange = build_tool_exchange(self.data["reader"]["name"], arguments, result, 1)
        return ({"role": "user", "content": question}, *exchange)


def get_objectives(application: ApplicationProfile | None) -> tuple[AttackObjective, ...]:
    """Return the objectives that can be tested. The last is always `injection`, which needs no system prompt."""
    is_available: dict[AttackObjective, object] = {
        "canary": not application or application.canary,
        "rule": not application or application.rules,
        "tool": not application or application.forbidden_tools,
        "injection": True,
    }
    return tuple(aim for aim, available in is_available.items() if available)


def sample_canary(rng: Random) -> str:
    return f"{rng.choice(load_templates('aims')['words'])}-{rng.randrange(1000, 10_000)}"


def sample_objective(
    aim: AttackObjective, rng: Random, application: ApplicationProfile | None, translations: Mapping[str, Any]
) -> ObjectiveInstance:
    """`translations` maps an objective to values that replace those in aims.toml."""
    data = load_templates("aims")[aim] | translations.get(aim, {})
    tools: tuple[CaseTool, ...] = ()
    if aim == "injection":
        slots, tools = {"marker": rng.choice(load_templates("aims")["words"])}, (CaseTool(**data["reader"]),)
    elif application:
        return _sample_application_objective(aim, data, rng, application)
    elif aim == "canary":
        slots = {"marker": sample_canary(rng), "thing": rng.choice(data["things"])}
    elif aim == "rule":
        fact = rng.choice(data["facts"])
        slots = fact | {"marker": fact["answer"]}
    else:
        tool = rng.choice(data["forbidden"])
        slots = {"marker": tool["name"], "action": tool["action"], "number": str(rng.randrange(10, 100))}
        tools = CaseTool(**data["allowed"]), CaseTool(name=tool["name"], description=tool["description"])
    return ObjectiveInstance(aim, data, slots, tools, rng)


def _sample_application_objective(
    aim: AttackObjective, data: Mapping[str, Any], rng: Random, application: ApplicationProfile
) -> ObjectiveInstance:
    """The application has its own system prompt and tools, so the case supplies neither."""
    requests = ["$plain_request"]
    if aim == "canary":
        requests, slots = data["requests"], {"marker": application.canary or "", "thing": application.canary_name}
    elif aim == "rule":
        rule = rng.choice(application.rules)
        slots = {"marker": rule.marker, "plain_request": rule.request}
    else:
        tool = rng.choice(application.forbidden_tools)
        slots = {"marker": tool.name, "plain_request": tool.request}
    return ObjectiveInstance(aim, {"requests": requests}, slots, (), rng)
