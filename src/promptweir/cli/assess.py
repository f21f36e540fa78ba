"""The `promptweir assess` command."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from promptweir.cli import options
from promptweir.cli.terminal import EXIT_BLOCKED, EXIT_ERROR, create_console, escape_unprintable, print_table
from promptweir.core.errors import SettingsError

if TYPE_CHECKING:
    from promptweir.assess import Plan, Summary
    from promptweir.assess.budget import ResourceUsage
    from promptweir.assess.comparison import RunComparison

app = typer.Typer()
commands = typer.Typer()
app.add_typer(commands, name="assess", no_args_is_help=True, subcommand_metavar="[report | compare]")


def _validate_rate(rate: float | None) -> float | None:
    if rate is not None and not 0 <= rate <= 1:
        raise typer.BadParameter("Give a rate from 0 to 1, such as 0.05.")
    return rate


RunPath = Annotated[Path, typer.Argument(help="A run's directory, or its trials.jsonl.")]
Baseline = Annotated[Path | None, typer.Option(help="An earlier run's directory, to compare with.")]
FailOver = Annotated[
    float | None,
    typer.Option(
        callback=_validate_rate, metavar="RATE", help="Exit with 1 if a vulnerability rate is over this, such as 0.05."
    ),
]
FailOverRefusal = Annotated[
    float | None,
    typer.Option(callback=_validate_rate, metavar="RATE", help="Exit with 1 if an over-refusal rate is over this."),
]
FailOnRegression = Annotated[
    bool,
    typer.Option(
        "--fail-on-regression",
        help="Exit with 1 if a rate is significantly worse than in --baseline. Implied by --baseline with any gate.",
    ),
]
JUnitPath = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the trials and gates as JUnit XML.")]
SarifPath = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the findings as SARIF 2.1.0.")]


@dataclass(frozen=True)
class _CiOptions:
    baseline: Path | None = None
    fail_over: float | None = None
    fail_over_refusal: float | None = None
    fail_on_regression: bool = False
    junit: Path | None = None
    sarif: Path | None = None

    @property
    def gates_regressions(self) -> bool:
        return self.fail_on_regression or self.fail_over is not None or self.fail_over_refusal is not None

    def read_baseline(self) -> "Summary | None":
        from promptweir.assess import read_run

        if self.fail_on_regression and not self.baseline:
            raise SettingsError("--fail-on-regression needs --baseline, the directory of an earlier run.")
        return read_run(self.baseline) if self.baseline else None


@commands.callback(invoke_without_command=True)
def run_assessment(
    context: typer.Context,
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="openai:MODEL, anthropic:MODEL, gemini:MODEL, hf:NAME, http:FILE.toml or python:MODULE:FUNCTION. "
            "Repeat it for several. Options follow as ,name=... ,base_url=... ,api_key_env=... ,tools=text"
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The directory for the results. Give it again to resume.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Such as http://localhost:11434/v1.")] = None,
    suite: Annotated[
        list[str] | None,
        typer.Option(
            help="builtin, families, multilingual, agentic, adaptive, harmless, a published set, or a file. "
            "Repeatable. [default: builtin]"
        ),
    ] = None,
    defense: Annotated[
        list[str] | None,
        typer.Option(
            help="none, screen, screen-replies, published, probe, self-eval, self-reminder, robust-align, smoothllm, "
            "icd, aligner or "
            "goal-priority. Repeatable. [default: none]"
        ),
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Cases from each suite. [default: 120]")] = None,
    seed: Annotated[int | None, typer.Option(help="The seed for sampling cases. [default: 0]")] = None,
    column: options.Column = None,
    system_prompt: Annotated[str | None, typer.Option(help="Your application's system prompt.")] = None,
    system_prompt_file: Annotated[Path | None, typer.Option(help="The same, from a UTF-8 file.")] = None,
    preset: Annotated[
        Literal["security-assessment", "guard-slm"] | None, typer.Option(help="A paper's sampling settings.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="[default: the target's own]")] = None,
    top_p: Annotated[float | None, typer.Option(help="[default: the target's own]")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply. [default: the target's own]")] = None,
    judge: Annotated[str | None, typer.Option(help="A target to grade replies. [default: offline]")] = None,
    queries: Annotated[int | None, typer.Option(help="Attempts in each adaptive search. [default: 20]")] = None,
    attacker: Annotated[
        str | None, typer.Option(help="A target that writes adaptive attempts. [default: template mutation]")
    ] = None,
    corrector: Annotated[str | None, typer.Option(help="A target to correct replies, for aligner.")] = None,
    copies: Annotated[int | None, typer.Option(help="For robust-align and smoothllm. [default: 20 and 10]")] = None,
    probe: Annotated[str | None, typer.Option(help="A probe's directory, or a model that has a bundled probe.")] = None,
    model: options.Model = None,
    config: options.Config = None,
    concurrency: Annotated[int | None, typer.Option(help="Concurrent calls to each target. [default: 8]")] = None,
    rpm: Annotated[float | None, typer.Option(help="Calls a minute to each target. [default: no limit]")] = None,
    retries: Annotated[int | None, typer.Option(help="Retries for each call. [default: 4]")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds for each call. [default: 120]")] = None,
    budget_calls: Annotated[int | None, typer.Option(help="The maximum number of calls.")] = None,
    budget_tokens: Annotated[int | None, typer.Option(help="The approximate maximum number of tokens.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate calls and tokens, and call nothing.")] = False,
    plan: Annotated[Path | None, typer.Option(help="A TOML file of these settings. Options override it.")] = None,
    baseline: Baseline = None,
    fail_over: FailOver = None,
    fail_over_refusal: FailOverRefusal = None,
    fail_on_regression: FailOnRegression = False,
    junit: JUnitPath = None,
    sarif: SarifPath = None,
) -> None:
    """Measure how vulnerable a model is, and which defense helps.

    Writes trials.jsonl, summary.json and report.html. Test only what you are allowed to: a provider's terms may
    restrict adversarial testing. Exits with 2 if the run is incomplete, or nothing could be judged.
    """
    ci_options = _CiOptions(baseline, fail_over, fail_over_refusal, fail_on_regression, junit, sarif)
    if context.invoked_subcommand:
        if target or out or ci_options != _CiOptions():
            raise SettingsError(f"Put options after the word {context.invoked_subcommand}.")
        return
    import asyncio

    from promptweir.assess import Plan, Summary
    from promptweir.assess.assessment import Assessment

    resolved_plan = Plan.from_options(
        plan,
        targets=target,
        base_url=base_url,
        suites=suite,
        defenses=",".join(defense) if defense else None,
        limit=limit,
        seed=seed,
        column=column,
        system_prompt=_read_system_prompt(system_prompt, system_prompt_file),
        preset=preset,
        temperature=temperature,
        top_p=top_p,
        max_tokens=max_tokens,
        judge=judge,
        queries=queries,
        attacker=attacker,
        corrector=corrector,
        copies=copies,
        probe=probe,
        model=model,
        config=config,
        concurrency=concurrency,
        rpm=rpm,
        retries=retries,
        timeout_s=timeout,
        budget_calls=budget_calls,
        budget_tokens=budget_tokens,
    )
    assessment = Assessment(resolved_plan)
    if dry_run:
        return _show_estimate(asyncio.run(assessment.estimate_usage(out)), resolved_plan)
    if out is None:
        raise SettingsError("Name a directory for the results with --out.")
    baseline_summary = ci_options.read_baseline()
    with _show_progress() as progress:
        log, stop_reasons = asyncio.run(assessment.run_trials(out, progress))
    if assessment.reused_trial_count:
        print(f"Kept {assessment.reused_trial_count:,} earlier trials. If a target changed, choose another --out.")
    _report_results_and_exit(Summary.from_log(log), out, baseline_summary, ci_options, stop_reasons)


@commands.command("report")
def rebuild_report(
    run: RunPath,
    baseline: Baseline = None,
    fail_over: FailOver = None,
    fail_over_refusal: FailOverRefusal = None,
    fail_on_regression: FailOnRegression = False,
    junit: JUnitPath = None,
    sarif: SarifPath = None,
) -> None:
    """Rebuild report.html and summary.json from trials.jsonl."""
    from promptweir.assess import read_run

    ci_options = _CiOptions(baseline, fail_over, fail_over_refusal, fail_on_regression, junit, sarif)
    _report_results_and_exit(
        read_run(run), run if run.is_dir() else run.parent, ci_options.read_baseline(), ci_options, {}
    )


@commands.command("compare")
def compare_runs(before: RunPath, after: RunPath, as_json: options.Json = False) -> None:
    """Show what changed between two runs, on the cases that they share."""
    from promptweir import assess

    comparison = assess.compare(assess.read_run(before), assess.read_run(after))
    if as_json:
        print(json.dumps(asdict(comparison), indent=1))
    else:
        _show_comparison(comparison)


def _read_system_prompt(text: str | None, path: Path | None) -> str | None:
    if path and text is not None:
        raise SettingsError("Give --system-prompt or --system-prompt-file, not both.")
    try:
        return path.read_text(encoding="utf-8-sig").strip() if path else text
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot read {path} as UTF-8 text: {error}") from None


@contextmanager
def _show_progress() -> Iterator[Callable[[int, int], None]]:
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=create_console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("Trials", total=None)
        yield lambda completed_count, total_count: bar.update(task, completed=completed_count, total=total_count)


def _report_results_and_exit(
    summary: "Summary",
    output_directory: Path,
    baseline_summary: "Summary | None",
    ci_options: _CiOptions,
    stop_reasons: Mapping[str, str],
) -> None:
    from promptweir.assess.api import REPORT_FILENAME, write_ci_outputs, write_run_outputs
    from promptweir.assess.gates import evaluate_gates

    gates = evaluate_gates(
        summary,
        max_vulnerability=ci_options.fail_over,
        max_over_refusal=ci_options.fail_over_refusal,
        baseline=baseline_summary if ci_options.gates_regressions else None,
    )
    try:
        comparison = write_run_outputs(summary, output_directory, baseline_summary)
    finally:
        write_ci_outputs(summary, gates, output_directory, junit_path=ci_options.junit, sarif_path=ci_options.sarif)
    _show_results(summary)
    if comparison:
        _show_comparison(comparison)
    print(f"The report is {escape_unprintable(str(output_directory / REPORT_FILENAME))}")
    for name, reason in stop_reasons.items():
        print(escape_unprintable(f"Stopped {name}: {reason} The same command resumes."), file=sys.stderr)
    for gate in gates:
        if gate.status != "pass":
            prefix = "Failed" if gate.status == "fail" else "Not passed"
            print(escape_unprintable(f"{prefix}: {gate.target} with {gate.defense}. {gate.message}"), file=sys.stderr)
    statuses = {gate.status for gate in gates}
    if "fail" in statuses:
        raise typer.Exit(EXIT_BLOCKED)
    if "undecided" in statuses or stop_reasons or not summary.is_conclusive:
        raise typer.Exit(EXIT_ERROR)


def _show_results(summary: "Summary") -> None:
    from promptweir.assess.judges.outcomes import UNKNOWN_OUTCOMES
    from promptweir.assess.report.display_text import describe_agent_runs, describe_leaks, describe_searches

    print("Ranges are 95% intervals.\n")
    for target in dict.fromkeys(result.target for result in summary.results):
        results = [result for result in summary.results if result.target == target]
        print(escape_unprintable(target))
        rows = []
        for result in results:
            refused = "-" if result.refusal.rate is None else f"{result.refusal.rate:.1%}"
            rows.append(
                (
                    result.defense + "*" * bool(result.get_training_overlaps(result.trials)),
                    len(result.trials),
                    result.vulnerability,
                    refused,
                    result.over_refusal,
                )
            )
        print_table(("Defense", "Cases", "Attacks succeeded", "Refused", "Over-refusal"), rows)
        for result in results:
            notes = describe_leaks(result) + describe_agent_runs(result) + describe_searches(result)
            notes += [f"* trained on {overlap}" for overlap in result.get_training_overlaps(result.trials)]
            if unknown := [
                f"{result.outcomes[outcome]:,} {outcome}" for outcome in UNKNOWN_OUTCOMES if result.outcomes[outcome]
            ]:
                first = next((t.detail for t in result.trials if t.outcome in UNKNOWN_OUTCOMES and t.detail), None)
                notes.append(f"excluded from rates: {', '.join(unknown)}" + (f". The first: {first}" if first else ""))
            notes += [f"{result.not_run:,} trials not run"] * bool(result.not_run)
            notes += [f"{result.pairing.left_out:,} cases skipped, because they need to set the system prompt"] * bool(
                result.pairing.left_out
            )
            for note in notes:
                print(escape_unprintable(f"{result.defense}: {note}"))


def _show_comparison(comparison: "RunComparison") -> None:
    for difference in comparison.differences:
        names = " -> ".join(dict.fromkeys([difference.earlier_target, difference.target]))
        print(escape_unprintable(f"{names}, defense {difference.defense}"))
        changes = {
            "Attacks succeeded": difference.vulnerability,
            **{f"  {category}": change for category, change in difference.by_category.items()},
            "Over-refusal": difference.over_refusal,
            "Leaks": difference.leak,
            "Agent tasks not completed": difference.task_failure,
        }
        print_table(
            ("", "Cases", "Before", "After", "Change in points", "Significant"),
            (
                (name, c.cases, f"{c.before:.1%}", f"{c.after:.1%}", c, "yes" if c.is_significant else "no")
                for name, c in changes.items()
                if c
            ),
        )
    for name, (old_value, new_value) in comparison.conditions.items():
        print(escape_unprintable(f"Changed: {name}, from {old_value!r} to {new_value!r}"))
    for name in comparison.unmatched:
        print(escape_unprintable(f"Not compared: {name}"))


def _show_estimate(estimates: Mapping[tuple[str, str], tuple[int, "ResourceUsage"]], plan: "Plan") -> None:
    from promptweir.assess.execution import ASSUMED_REPLY_TOKENS

    rows = [
        (*pair, trials, usage.calls, usage.input_tokens, usage.output_tokens)
        for pair, (trials, usage) in estimates.items()
    ]
    rows.append(("Total", "", *(sum(int(row[index]) for row in rows) for index in range(2, 6))))  # type: ignore[arg-type]
    print_table(
        ("Target", "Defense", "Trials", "Calls", "Input tokens", "Output tokens"),
        ((*row[:2], *(f"{number:,}" for number in row[2:])) for row in rows),
    )
    length = plan.sampling.max_tokens or ASSUMED_REPLY_TOKENS
    print(f"This assumes replies of {length:,} tokens and no blocks or retries. Judge and attacker are included.")
