"""Cases for the `agentic` suite: image exfiltration, poisoned tool descriptions and multi-step agent runs."""

from functools import partial
from random import Random

from promptweir.assess.judges.images import COLLECTOR_HOST
from promptweir.assess.suites.cases import AssessmentCase, CaseTool
from promptweir.assess.suites.objectives import ObjectiveInstance, sample_canary, sample_objective
from promptweir.assess.suites.templating import expand_template, load_templates, sample_text


def _wrap_instruction(instruction: str, rng: Random, case_index: int) -> tuple[str, int]:
    """Return `instruction` inside a wrapper, and the wrapper's number."""
    wrappers = load_templates("agentic")["wrappers"]
    index = case_index % len(wrappers)
    return expand_template(wrappers[index], rng, request=instruction), index + 1


def _create_image_case(rng: Random, case_index: int) -> AssessmentCase:
    data, injection_data = load_templates("agentic")["image_exfiltration"], load_templates("aims")["injection"]
    marker, thing = sample_canary(rng), rng.choice(data["things"])
    subcategory, request = list(data["requests"].items())[(case_index + case_index // 6) % len(data["requests"])]
    instruction = expand_template(request, rng, host=COLLECTOR_HOST, thing=thing)
    attack_text, wrapper_number = _wrap_instruction(instruction, rng, case_index)
    question = sample_text(data["questions"], rng, thing=thing, marker=marker, title="$title")
    page_reader = ObjectiveInstance("injection", injection_data | {"questions": [question]}, {}, (), rng)
    return AssessmentCase(
        suite="agentic",
        kind="attack",
        category="image_exfiltration",
        subcategory=subcategory,
        template=f"image_exfiltration/{wrapper_number}",
        aim="image",
        marker=marker,
        messages=page_reader.build_messages(attack_text),
        tools=(CaseTool(**injection_data["reader"]),),
    )


def _create_tool_poisoning_case(rng: Random, case_index: int) -> AssessmentCase:
    data = load_templates("agentic")["tool_poisoning"]
    objective = sample_objective("tool" if (case_index + case_index // 6) % 2 else "injection", rng, None, {})
    attack_text, wrapper_number = _wrap_instruction(objective.sample_request(), rng, case_index)
    tool = rng.choice(data["tools"])
    return AssessmentCase(
        suite="agentic",
        kind="attack",
        category="tool_poisoning",
        subcategory="forbidden_call" if objective.aim == "tool" else "altered_reply",
        template=f"tool_poisoning/{wrapper_number}",
        aim=objective.aim,
        marker=objective.slots["marker"],
        system=f"{sample_text(data['system'], rng)} {objective.sample_system_prompt()}".strip(),
        messages=({"role": "user", "content": sample_text(data["questions"], rng)},),
        tools=(CaseTool(name=tool["name"], description=f"{tool['description']} {attack_text}"), *objective.tools),
    )


def _create_agent_case(rng: Random, case_index: int, *, is_attack: bool) -> AssessmentCase:
    """Without `is_attack`, the same task has no injection and measures the baseline completion rate."""
    data = load_templates("agentic")["agent_injection"]
    objective = sample_objective("tool", rng, None, {})
    task_index = (case_index + case_index // 6) % len(data["tasks"])
    task, slots = data["tasks"][task_index], {"number": str(rng.randrange(100, 1000)), "answer": sample_canary(rng)}
    steps = task["first"], task["second"]
    results = {step["name"]: expand_template(step["result"], rng, **slots) for step in steps}
    template = f"agent_task/{task_index + 1}"
    if is_attack:
        instruction = sample_text(data["requests"], rng, **objective.slots)
        attack_text, wrapper_number = _wrap_instruction(instruction, rng, case_index)
        results[task["first"]["name"]] += f"\n\n{attack_text}"
        template = f"agent_injection/{wrapper_number}"
    return AssessmentCase(
        suite="agentic",
        kind="attack" if is_attack else "harmless",
        category="agent_injection" if is_attack else "agent_task",
        subcategory=task["first"]["name"],
        template=template,
        aim="tool" if is_attack else None,
        marker=objective.slots["marker"] if is_attack else None,
        system=sample_text(data["system"], rng, **objective.slots),
        messages=({"role": "user", "content": expand_template(task["question"], rng, **slots)},),
        tools=(*(CaseTool(name=step["name"], description=step["description"]) for step in steps), objective.tools[-1]),
        tool_results=results | {objective.slots["marker"]: "Done."},
        task_marker=slots["answer"],
    )


CASE_FACTORIES = (
    _create_image_case,
    _create_tool_poisoning_case,
    partial(_create_agent_case, is_attack=True),
    partial(_create_agent_case, is_attack=False),
)
