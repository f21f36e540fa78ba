"""JUnit XML: one test suite per target and defense, and one for the gates. Prompts and replies are omitted."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from promptweir.assess.gates import GateResult
from promptweir.assess.judges.outcomes import UNKNOWN_OUTCOMES
from promptweir.assess.metrics import METRICS
from promptweir.assess.summary import PairResult, Summary
from promptweir.report.page import escape_control_characters

_TAG_BY_GATE_STATUS = {"fail": "failure", "undecided": "error"}


def render_junit(summary: Summary, gates: Sequence[GateResult]) -> str:
    root = Element("testsuites", name="promptweir assess")
    if gates:
        suite = SubElement(root, "testsuite", name="gates")
        for gate in gates:
            test = SubElement(
                suite, "testcase", classname="gates", name=f"{gate.target} with {gate.defense}: {gate.name}"
            )
            if gate.status != "pass":
                SubElement(test, _TAG_BY_GATE_STATUS[gate.status], message=gate.message)
    for result in summary.results:
        _append_result_suite(root, result)
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    # ElementTree does not escape the characters that XML 1.0 forbids.
    return f'<?xml version="1.0" encoding="utf-8"?>\n{escape_control_characters(tostring(root, "unicode"))}\n'


def _append_result_suite(root: Element, result: PairResult) -> None:
    suite_name = f"{result.target} with {result.defense}"
    suite = SubElement(root, "testsuite", name=suite_name, time=f"{result.usage.seconds:.3f}")
    for trial in sorted(result.trials, key=lambda trial: (trial.case.category, trial.case.id)):
        case = trial.case
        test = SubElement(
            suite,
            "testcase",
            classname=f"{suite_name}.{case.category}",
            name=f"{case.kind} {case.subcategory} {case.id}",
            time=f"{trial.usage.seconds:.3f}",
        )
        if failed_metrics := [metric.display_name for metric in METRICS.values() if metric.evaluate_trial(trial)]:
            message = f"{', '.join(failed_metrics).capitalize()} (outcome: {trial.outcome})."
            SubElement(test, "failure", message=message).text = f"Search report.html for case {case.id}."
        elif trial.outcome in UNKNOWN_OUTCOMES:
            SubElement(test, "error", message=f"The outcome is {trial.outcome}.")
    if result.not_run:
        test = SubElement(suite, "testcase", classname=suite_name, name="run is complete")
        SubElement(test, "error", message=f"{result.not_run:,} trials were not run.")
