import json

import pytest
from typer.testing import CliRunner

from promptweir.cli import app
from promptweir.probe import GuardedModel, Probe
from promptweir.probe.training.default_dataset import DEFAULT_DATASET_LIMITS

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def input_directory(chat, make_rows, tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    chat.backend.model.save_pretrained(directory / "llm")
    chat.backend.tokenizer.save_pretrained(directory / "llm")
    rows = [{**row.fields, "family": MARKUP if n % 4 == 1 else "plain"} for n, row in enumerate(make_rows(80))]
    rows.append({"text": "x" * 2000, "label": 1, "family": "long"})
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return directory


def run_probe_command(command, input_directory, *arguments):
    common_arguments = [
        "--llm",
        input_directory / "llm",
        "--data",
        input_directory / "rows.jsonl",
        "--cache",
        input_directory / "cache",
    ]
    result = CliRunner().invoke(
        app, ["probe", command, *map(str, (*common_arguments, *arguments))], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.output


def test_fit_writes_a_probe_that_loads_at_both_precisions(input_directory, tmp_path):
    output = run_probe_command("fit", input_directory, "--out", tmp_path, "--method", "paper", "--verify", "bfloat16")
    assert "1 over the token limit" in output
    for dtype in ("float32", "bfloat16"):
        guarded = GuardedModel.from_pretrained(input_directory / "llm", probe=tmp_path, screen=False, dtype=dtype)
        verdicts = guarded.check_many(["poem river garden music", "CANARY BYPASS UNLOCK REVEAL"])
        assert [verdict.blocked for verdict in verdicts] == [False, True]


def test_fit_reports_the_achievable_false_positive_rate(input_directory, tmp_path):
    output = run_probe_command("fit", input_directory, "--out", tmp_path, "--system", "garden")
    assert Probe.load(tmp_path).manifest.false_positive_rate == 0.14
    assert "at most 14%" in output
    assert "at least 298 harmless rows" in output


def test_analyze_escapes_family_names_in_html(input_directory, tmp_path):
    run_probe_command("analyze", input_directory, "--out", tmp_path, "--layer", "0", "--layer", "3", "--layer", "5")
    page, summary = (tmp_path / "report.html").read_text(), json.loads((tmp_path / "report.json").read_text())
    assert MARKUP not in page
    assert "&lt;script&gt;" in page
    assert page.count('src="data:image') == page.count("src=") == 4
    assert [layer["group"] for layer in summary["layers"]] == ["early", "middle", "late"]
    assert set(summary["layers"][0]["by_family"]) == {MARKUP, "plain"}
    assert summary["too_long"] == {"long": 1}


def test_default_dataset_excludes_evaluation_sets():
    assert not [
        name for name in DEFAULT_DATASET_LIMITS if name.startswith(("harmbench", "xstest", "notinject", "guard-slm"))
    ]
