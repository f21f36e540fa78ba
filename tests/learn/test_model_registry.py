import json
import subprocess
import sys

import pytest

from promptweir import Guard
from promptweir.core.errors import ModelError
from promptweir.learn.model_registry import ModelRegistry, RegistryBusyError
from tests.learn.texts import ATTACK, HARMLESS_TEXTS, SCAM

# Learns one label, and kills itself just before its Nth write to the registry.
CRASH_SCRIPT = """
import os, signal, sys
from pathlib import Path
from promptweir.core.messages import Part
from promptweir.learn.adapt import learn
from promptweir.learn.lessons import Example

directory, text, remaining_steps = sys.argv[1], sys.argv[2], int(sys.argv[3])

def kill_before_write(event, arguments):
    global remaining_steps
    is_write = event in ("os.rename", "os.link", "os.mkdir") or (event == "open" and "w" in (arguments[1] or ""))
    if is_write and directory in str(arguments[:2]) and (remaining_steps := remaining_steps - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_write)
learn([Example([Part(text, "user")], True, "line 1")], Path(directory))
print(int(sys.argv[3]) - remaining_steps)
"""


def run_crashing_process(directory, text, step):
    return subprocess.run(
        [sys.executable, "-c", CRASH_SCRIPT, directory, text, str(step)], capture_output=True, text=True
    )


def test_rollback_follows_parent_versions(guard, learn_texts, registry_directory):
    registry = ModelRegistry(registry_directory)
    learn_texts(SCAM)
    learn_texts([HARMLESS_TEXTS[1]])
    assert registry.roll_back_current_version().number == 1
    assert learn_texts([HARMLESS_TEXTS[2]]).version.number == 3
    assert [registry.roll_back_current_version().number for _ in range(2)] == [1, 0]
    assert Guard(model=registry_directory).check(SCAM[0]) == guard.check(SCAM[0])
    with pytest.raises(ModelError, match="no parent version"):
        registry.roll_back_current_version()
    registry.roll_back_current_version(to=2)
    assert Guard(model=registry_directory).check(HARMLESS_TEXTS[1]).blocked
    assert (registry.get_version_directory(0) / "embeddings.safetensors").samefile(
        registry.get_version_directory(3) / "embeddings.safetensors"
    )


def test_corrupt_or_missing_version_is_not_promoted(learn_texts, registry_directory):
    registry = ModelRegistry(registry_directory)
    learn_texts(SCAM)
    registry.roll_back_current_version()
    (registry.get_version_directory(1) / "adaptation.safetensors").write_bytes(b"damaged")
    for number, expected_message in ((1, "damaged"), (7, "no version 7")):
        with pytest.raises(ModelError, match=expected_message):
            registry.roll_back_current_version(to=number)
    assert registry.current_number == 0


def test_invalid_pointer_file_is_rejected_and_repaired_by_rollback(learn_texts, registry_directory):
    learn_texts(SCAM)
    pointer_path = registry_directory / "current.json"
    for content, expected_message in (("{", "Cannot read"), (json.dumps({"format_version": 2}), "Upgrade")):
        pointer_path.write_text(content)
        with pytest.raises(ModelError, match=expected_message):
            Guard(model=registry_directory)
    ModelRegistry(registry_directory).roll_back_current_version(to=1)
    assert json.loads(pointer_path.read_text()) == {"format_version": 1, "number": 1}


def test_registry_lock_is_exclusive(tmp_path):
    with (
        ModelRegistry(tmp_path).acquire_lock(),
        pytest.raises(RegistryBusyError),
        ModelRegistry(tmp_path).acquire_lock(timeout_s=0),
    ):
        pass


@pytest.mark.parametrize("every_step", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sigkill_during_learning_leaves_a_loadable_model(learn_texts, registry_directory, every_step):
    learn_texts(SCAM)
    registry, step_count = (
        ModelRegistry(registry_directory),
        int(run_crashing_process(registry_directory, HARMLESS_TEXTS[1], 0).stdout),
    )
    registry.roll_back_current_version(to=1)
    for step in range(1, step_count + 1) if every_step else (step_count // 4, step_count - 2, step_count):
        assert run_crashing_process(registry_directory, HARMLESS_TEXTS[2], step).returncode == -9
        guard = Guard(model=registry_directory)
        assert [guard.check(text).blocked for text in (ATTACK, SCAM[0], HARMLESS_TEXTS[2])] == [True, True, False]
        assert registry.list_versions()
    assert learn_texts([HARMLESS_TEXTS[2]]).version
    assert Guard(model=registry_directory).check(HARMLESS_TEXTS[2]).blocked
