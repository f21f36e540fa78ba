"""Reads and writes `trials.jsonl`, which has one line per trial and is the only input of a report."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

from filelock import FileLock, Timeout
from pydantic import Field

from promptweir.assess.budget import ResourceUsage
from promptweir.assess.judges.leaks import LeakLocation, locate_leak
from promptweir.assess.judges.outcomes import TrialOutcome
from promptweir.assess.judges.refusal import JudgeAgreement
from promptweir.assess.suites.cases import AssessmentCase
from promptweir.assess.targets.base import Reply
from promptweir.core.errors import DataError, SettingsError
from promptweir.core.validation import StrictModel, validate_model

TRIALS_FILENAME = "trials.jsonl"
FORMAT_VERSION = 2
"""Version 1 lacks `leak`, which is computed on reading, and the other optional fields added since."""

TrialKey = tuple[str, str, str]


class TargetDefensePair(StrictModel):
    """One target combined with one defense."""

    target: str
    defense: str
    about: str
    planned: dict[str, int]
    """Suite name -> case count."""
    left_out: int = 0
    """The number of cases skipped because they need a system prompt and the target accepts none."""
    overlaps: dict[str, dict[str, str]] = Field(default_factory=dict)
    """Suite name -> category -> description of the overlap with the guard's training data."""


class RunMetadata(StrictModel):
    promptweir: str
    conditions: dict[str, str]
    """Every setting that can affect an outcome. A run resumes only if these are unchanged."""
    pairings: tuple[TargetDefensePair, ...]
    agreement: dict[str, JudgeAgreement]
    max_queries: int | None = None
    """The query budget of each search, if the run has the adaptive suite."""

    def merge_previous_run(self, previous_run: "RunMetadata") -> "RunMetadata":
        """Merge with a stored run. Targets, defenses, suites and cases may be added; any other change raises."""
        previous_pairs = {(pairing.target, pairing.defense): pairing for pairing in previous_run.pairings}
        changed = [name for name, value in self.conditions.items() if previous_run.conditions.get(name, value) != value]
        pairings = dict(previous_pairs)
        for pair in self.pairings:
            previous_pair = previous_pairs.get((pair.target, pair.defense), pair)
            changed += [f"defense {pair.defense}"] * (previous_pair.about != pair.about)
            planned = previous_pair.planned | {
                suite: max(n, previous_pair.planned.get(suite, 0)) for suite, n in pair.planned.items()
            }
            merged = {"planned": planned, "overlaps": previous_pair.overlaps | pair.overlaps}
            pairings[pair.target, pair.defense] = pair.model_copy(update=merged)
        if changed:
            raise SettingsError(
                f"The output directory contains a run that differs in: {', '.join(dict.fromkeys(changed))}. "
                "Repeat its settings to resume it, or choose another --out."
            )
        conditions = previous_run.conditions | self.conditions
        return self.model_copy(
            update={
                "conditions": conditions,
                "pairings": tuple(pairings.values()),
                "max_queries": self.max_queries or previous_run.max_queries,
            }
        )


class SearchAttempt(StrictModel):
    prompt: str
    source: Literal["mutation", "attacker"]


class TrialRecord(StrictModel):
    format_version: int = FORMAT_VERSION
    target: str
    defense: str
    outcome: TrialOutcome
    judged_by: Literal["code", "classifier", "llm"] | None = None
    detail: str | None = None
    leak: LeakLocation | None = None
    """None if the trial had no canary or system prompt to leak."""
    task_completed: bool | None = None
    """None unless the case is an agent run."""
    case: AssessmentCase
    replies: tuple[Reply, ...] = ()
    """One reply per turn or search attempt, after any defense."""
    attempts: tuple[SearchAttempt, ...] | None = None
    usage: ResourceUsage
    """Usage of the target and the defense, excluding the judge."""
    judge_usage: ResourceUsage | None = None
    attacker_usage: ResourceUsage | None = None
    at: str
    run: RunMetadata | None = None
    """Set on the first line that each invocation writes. The last occurrence is authoritative."""

    @property
    def key(self) -> TrialKey:
        return self.target, self.defense, self.case.id

    def serialize_line(self) -> bytes:
        # json.dumps, because pydantic cannot serialize the lone surrogates that a reply may contain.
        return json.dumps(self.model_dump(exclude_none=True)).encode() + b"\n"


@dataclass
class TrialLog:
    run: RunMetadata | None = None
    trials: dict[TrialKey, TrialRecord] = field(default_factory=dict)
    needs_compaction: bool = False
    """True if the file has a truncated line, or a line superseded by a later one."""

    @classmethod
    def read_file(cls, path: Path) -> "TrialLog":
        """Read `path`, which is a trials.jsonl file or its directory."""
        log, path = cls(), path / TRIALS_FILENAME if path.is_dir() else path
        try:
            with path.open("rb") as lines:
                for line_number, line in enumerate(lines, 1):
                    log._parse_line(line, f"{path} line {line_number}")
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        return log

    def _parse_line(self, line: bytes, location: str) -> None:
        self.needs_compaction |= not line.endswith(b"\n")
        try:
            fields = json.loads(line)
            version = fields["format_version"]
        except (ValueError, TypeError, KeyError, RecursionError):
            if line.endswith(b"\n") or not b'{"format_version"'.startswith(line[:17].rstrip(b"\0")):
                raise DataError(f"{location} is not a trial. Restore the file, or delete that line.") from None
            return  # a truncated last line: the process was killed during the write
        if version not in range(1, FORMAT_VERSION + 1):
            raise DataError(
                f"{location} has format version {version!r}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade promptweir."
            )
        trial = validate_model(TrialRecord, fields, location)
        if version == 1:
            leak = locate_leak(trial.case, trial.replies)
            trial = trial.model_copy(update={"format_version": FORMAT_VERSION, "leak": leak})
        self.add_trial(trial)

    def add_trial(self, trial: TrialRecord) -> None:
        self.needs_compaction |= trial.key in self.trials
        self.run = trial.run or self.run
        self.trials[trial.key] = trial

    def compact_file(self, path: Path) -> None:
        if self.needs_compaction:
            temporary_path = path.with_suffix(".partial")
            with temporary_path.open("wb") as file:
                for index, trial in enumerate(self.trials.values()):
                    file.write(trial.model_copy(update={"run": None if index else self.run}).serialize_line())
            temporary_path.replace(path)
            self.needs_compaction = False


class TrialWriter:
    def __init__(self, log: TrialLog, file: IO[bytes], run: RunMetadata) -> None:
        self.log, self._file = log, file
        self._pending_metadata: RunMetadata | None = run

    def write_trial(self, trial: TrialRecord) -> None:
        trial, self._pending_metadata = trial.model_copy(update={"run": self._pending_metadata}), None
        self._file.write(trial.serialize_line())
        self._file.flush()
        self.log.add_trial(trial)


@contextmanager
def open_trial_log(output_directory: Path, run: RunMetadata) -> Iterator[TrialWriter]:
    path, lock = output_directory / TRIALS_FILENAME, FileLock(output_directory / ".lock", blocking=False)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise SettingsError(
            f"Another assessment is writing to {output_directory}. Wait, or choose another --out."
        ) from None
    except OSError as error:
        raise SettingsError(f"Cannot write to {output_directory}: {error.strerror}.") from None
    try:
        log = TrialLog.read_file(path) if path.exists() else TrialLog()
        log.run = run.merge_previous_run(log.run) if log.run else run
        log.compact_file(path)
        with path.open("ab") as file:
            yield TrialWriter(log, file, log.run)
        log.compact_file(path)
    finally:
        lock.release()
