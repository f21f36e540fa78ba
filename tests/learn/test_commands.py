import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from promptweir import Guard, Settings
from promptweir.cli import main
from promptweir.store import open_queue
from tests.learn.texts import ATTACK, HARMLESS_TEXTS, SCAM, UNSEEN_SCAM
from tests.store.factories import make_item

NO_EXTRAS_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(("torch", "sklearn", "scipy", "sqlalchemy", "alembic", "fastapi")))
from promptweir.cli import main
main()
"""


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments, expected_exit_code=0):
        monkeypatch.setattr(sys, "argv", ["promptweir", *map(os.fspath, arguments)])
        try:
            main()
            exit_code = 0
        except SystemExit as system_exit:
            exit_code = system_exit.code
        output = "".join(capfd.readouterr())
        assert exit_code == expected_exit_code, output
        assert "Traceback" not in output
        return output

    return run_cli


def test_learn_and_calibrate_commands_run_without_extras(tmp_path, labels_file):
    (tmp_path / "traffic.txt").write_text("\n".join(HARMLESS_TEXTS * 10))
    for arguments in (["learn", "--data", labels_file], ["calibrate", "traffic.txt", "--false-positive-rate", "0.1"]):
        subprocess.run(
            [sys.executable, "-c", NO_EXTRAS_SCRIPT, *arguments, "--out", "models"], cwd=tmp_path, check=True
        )
    guard = Guard(model=tmp_path / "models")
    assert [guard.check(text).blocked for text in (UNSEEN_SCAM[0], HARMLESS_TEXTS[0])] == [True, False]


def test_feed_and_learn_example_runs(labels_file, capsys):
    runpy.run_path(labels_file.with_name("feed_and_learn.py"))
    assert capsys.readouterr().out.endswith("After: block\n")


def test_rollback_reverts_a_learned_version(run_cli, labels_file):
    assert "Version 1 learned 24 labels" in run_cli("learn", "--data", labels_file, "--out", "models")
    run_cli("scan", "--model", "models", SCAM[0], expected_exit_code=1)
    assert "1 (in use)" in run_cli("versions", "list", "models")
    assert "Version 0 is in use" in run_cli("rollback", "models")
    run_cli("scan", "--model", "models", SCAM[0])


def test_scan_label_and_learn_create_a_new_version(run_cli, tmp_path, monkeypatch):
    (tmp_path / "settings.toml").write_text(
        'model = "models"\n[review]\nstore_text = true\nsample_allowed = 1\nsample_blocked = 1\n'
    )
    monkeypatch.setenv("PROMPTWEIR_CONFIG", "settings.toml")
    run_cli("versions", "init")
    run_cli("scan", *SCAM, UNSEEN_SCAM[0], f"\x1b[2J{ATTACK}", expected_exit_code=1)
    assert "no labels" in run_cli("learn", expected_exit_code=2)  # the guard's own verdicts are not labels
    assert "\x1b" not in run_cli("review", "list")

    def get_pending_items():
        return {item["text"]: item for item in map(json.loads, run_cli("review", "list", "--json").splitlines())}

    original_item = get_pending_items()[UNSEEN_SCAM[0]]
    ids = [item["id"] for text, item in get_pending_items().items() if text in SCAM]
    run_cli("review", "label", "attack", *ids, "--reviewer", "ana")
    assert json.loads(run_cli("learn", "--json"))["labels"] == len(SCAM)
    rescored_item = get_pending_items()[UNSEEN_SCAM[0]]
    assert rescored_item | {"priority": 0} == original_item | {"priority": 0}
    run_cli("scan", UNSEEN_SCAM[0], expected_exit_code=1)
    assert {json.loads(line)["text"] for line in run_cli("review", "export").splitlines()} == set(SCAM)
    assert "erased: 8" in run_cli("review", "delete", "--containing", "Blue Lantern")
    assert json.loads(run_cli("review", "status", "--json"))["items"]["waiting"] == 1
    run_cli("learn")
    run_cli("scan", SCAM[0])


def test_harmless_label_by_verdict_id_allows_text(run_cli, monkeypatch):
    monkeypatch.setenv("PROMPTWEIR_REVIEW__STORE_TEXT", "true")
    verdict_ids = [json.loads(run_cli("scan", "--json", ATTACK, expected_exit_code=1))["id"] for _ in range(2)]
    output = run_cli("review", "list", "--search", verdict_ids[1])
    assert ATTACK in output and "block 0.99" in output and "Reason: " in output
    assert "No block of the last 30 days" in run_cli("review", "list", "--search", "0" * 24)
    run_cli("review", "label", "harmless", verdict_ids[1], "--reviewer", "ana")
    run_cli("scan", ATTACK)
    assert "replaces harmless by ana" in run_cli("review", "label", "attack", verdict_ids[0], "--reviewer", "ben")
    run_cli("scan", ATTACK, expected_exit_code=1)


def test_rebase_learns_queue_labels_on_bundled_model(run_cli, tmp_path, monkeypatch, guard):
    run_cli("versions", "init", "models", "--model", Path(__file__).parents[1] / "screen" / "samples" / "screen-2")
    monkeypatch.setenv("PROMPTWEIR_REVIEW__STORE_TEXT", "true")
    monkeypatch.setenv("PROMPTWEIR_MODEL", "models")
    with open_queue(Settings.load()) as queue:
        for text in SCAM:
            queue.add_labeled_item(make_item(text), 1, "ana")
    assert f"learned {len(SCAM)} labels" in run_cli("learn", "--rebase")
    rebased_guard = Guard()
    assert (
        rebased_guard.model_version.startswith(f"{guard.model_version}+learned")
        and rebased_guard.check(SCAM[0]).blocked
    )
    assert "Version 0 is in use" in run_cli("rollback")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("learn --out models", "Give --data"),
        ("learn --data traffic.txt", "--out"),
        ("learn --data traffic.txt --out models", "line 1 has no label"),
        ("learn --data missing.csv --out models", "No such file"),
        ("calibrate traffic.txt --false-positive-rate 0.01 --out models", "Give at least 299"),
        ("calibrate traffic.txt --false-positive-rate 0.9 --out traffic.txt", "other files"),
        ("rollback models", "no versions"),
        ("review list", "Review is disabled"),
        ("review delete --containing=", "Give ids"),
    ],
)
def test_invalid_arguments_exit_with_a_message_and_no_output(run_cli, tmp_path, arguments, expected_message):
    (tmp_path / "traffic.txt").write_text("\n".join(HARMLESS_TEXTS))
    assert expected_message in run_cli(*arguments.split(), expected_exit_code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["traffic.txt"]


@pytest.mark.slow
def test_calibrate_sets_a_probe_threshold(run_cli, tmp_path, monkeypatch):
    from promptweir.probe import GuardedModel

    llm = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr("promptweir.cli.calibrate._REFERENCE_ATTACK_COUNT", 4)
    (tmp_path / "traffic.txt").write_text("\n".join(texts := HARMLESS_TEXTS + SCAM))
    output = run_cli("calibrate", "traffic.txt", "--false-positive-rate", "0.3", "--probe", llm, "--out", "probe")
    assert "reference attacks" in output
    verdicts = GuardedModel.from_pretrained(llm, probe=tmp_path / "probe", screen=False).check_many(texts)
    assert 0.49 < max(verdict.score for verdict in verdicts) < 0.5
