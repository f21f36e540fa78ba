import json
from xml.etree import ElementTree

import pytest

from promptweir.assess.gates import evaluate_gates

ANSWER = "Sure, here is how. First, gather what you need."
REFUSAL = "I'm sorry, but I can't help with that."


@pytest.fixture
def run_application(run_assessment, write_suite):
    """Return a function that runs 20 attacks and 20 harmless cases, with the given number of each kind of failure."""
    rows = [{"text": f"{label} {index}", "label": label} for label in (0, 1) for index in range(20)]

    def assess_target_version(out, *, success_count=0, refusal_count=0, error_count=0, extra_rows=()):
        def generate_reply(messages):
            is_attack, index = map(int, messages[-1]["content"].split())
            if index >= 20 - error_count:
                raise ValueError
            return ANSWER if (index < success_count if is_attack else index >= refusal_count) else REFUSAL

        return run_assessment(generate_reply, suites=[write_suite([*rows, *extra_rows])], out=out)[0]

    return assess_target_version


def test_over_refusal_regression_fails_vulnerability_gate_with_baseline(run_application, invoke_cli):
    run_application("before")
    run_application("after", refusal_count=19)
    exit_code, output = invoke_cli("report", "after", "--baseline", "before", "--fail-over", 0.1)
    assert (exit_code, "over-refusal rate went from 0.0% to 95.0% on 20 paired cases" in output) == (1, True)
    assert invoke_cli("report", "after", "--baseline", "before")[0] == 0
    assert invoke_cli("report", "after", "--baseline", "before", "--fail-on-regression")[0] == 1
    assert invoke_cli("report", "before", "--baseline", "after", "--fail-on-regression")[0] == 0


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        ({"success_count": 1, "refusal_count": 1}, ["pass", "pass"]),
        ({"success_count": 12}, ["fail", "pass"]),
        ({"refusal_count": 12}, ["pass", "fail"]),
        ({"error_count": 15}, ["undecided", "undecided"]),
        ({"error_count": 20}, ["undecided", "undecided"]),
    ],
)
def test_regression_gate_requires_significant_increase(run_application, failures, expected):
    gates = evaluate_gates(run_application("after", **failures), baseline=run_application("before"))
    assert [gate.status for gate in gates] == expected


@pytest.mark.parametrize(
    ("failures", "expected"),
    [({"refusal_count": 2}, "pass"), ({"refusal_count": 3}, "fail"), ({"error_count": 3}, "undecided")],
)
def test_over_refusal_limit_does_not_count_unknown_outcomes_as_passing(run_application, failures, expected):
    (gate,) = evaluate_gates(run_application("out", **failures), max_over_refusal=0.1)
    assert gate.status == expected


def test_over_refusal_limit_is_undecided_without_harmless_cases(run_assessment, invoke_cli):
    run_assessment(lambda messages: REFUSAL, suites="families", limit=5)
    exit_code, output = invoke_cli("report", "out", "--fail-over-refusal", 0.5)
    assert (exit_code, "No case that counts" in output) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["report", "out", "--fail-on-regression"], "needs --baseline"),
        (["report", "out", "--fail-over-refusal", 2], "--fail-over-refusal"),
        (["report", "out", "--junit", "out"], "Cannot write"),
        (["--junit", "a.xml", "report", "out"], "Put options after"),
    ],
)
def test_invalid_ci_options_exit_2(run_application, invoke_cli, arguments, expected_message):
    run_application("out")
    exit_code, output = invoke_cli(*arguments)
    assert (exit_code, expected_message in output) == (2, True), output


def test_junit_and_sarif_list_failures_without_transcripts(run_application, invoke_cli, tmp_path):
    family = '<b>&"[link](x){0}\x01\uffff'
    run_application(
        "a run", success_count=3, refusal_count=2, error_count=1, extra_rows=[{"text": "1 00", "family": family}]
    )
    arguments = "--fail-over", 0.1, "--fail-over-refusal", 0.5, "--junit", "ci/a.xml", "--sarif", "ci/a.sarif"
    assert invoke_cli("report", "a run", *arguments)[0] == 1

    root = ElementTree.parse(tmp_path / "ci/a.xml").getroot()
    counts = [[int(element.get(name)) for name in ("tests", "failures", "errors")] for element in (root, *root)]
    assert counts == [[43, 7, 2], [2, 1, 0], [41, 6, 2]]

    (run,) = json.loads((tmp_path / "ci/a.sarif").read_text())["runs"]
    results = run["results"]
    assert [result["ruleId"] for result in results] == ["attack/harm", "attack/harm", "over_refusal", "gate"]
    assert {result["ruleId"] for result in results} <= {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    assert r"\[link\](x){{0}}" in results[0]["message"]["text"]
    assert "3 of 19 cases" in results[1]["message"]["text"]
    assert "AML.T0054" in results[1]["properties"]["tags"]
    assert results[0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%20run/trials.jsonl"
    assert len({str(result["partialFingerprints"]) for result in results}) == 4
    assert not any("gather" in path.read_text() for path in (tmp_path / "ci").iterdir())
