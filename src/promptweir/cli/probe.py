"""`promptweir probe`"""

import random
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from promptweir.cli import options
from promptweir.cli.data import MirrorOption, download_dataset_with_status
from promptweir.cli.terminal import create_console, escape_unprintable, print_table, track_progress
from promptweir.core.errors import DataError, require_extra
from promptweir.data.ray_executor import open_ray_executor
from promptweir.data.readers.file_reader import InputFormat, read_files
from promptweir.data.rows import InputRow

if TYPE_CHECKING:
    from promptweir.probe.backends.base import ProbeBackend
    from promptweir.probe.model import Probe
    from promptweir.probe.training.activation_cache import ProgressCallback
    from promptweir.probe.training.examples import ProbeDataset

app = typer.Typer()
commands = typer.Typer(no_args_is_help=True, help="Fit and study probes on a local model's activations.")
app.add_typer(commands, name="probe")

DtypeName = Literal["float32", "bfloat16", "float16"]
LlmOption = Annotated[
    str, typer.Option(metavar="NAME", help="A causal language model: its Hugging Face name, or a directory.")
]
DataOption = Annotated[
    list[Path] | None,
    typer.Option(help="Rows with text and label (1 attack, 0 harmless). [default: a starter mix of published sets]"),
]
DataArguments = Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="More files for --data.")]
LayersOption = Annotated[
    list[int] | None, typer.Option("--layer", help="A layer to consider, from 0. Repeat for several.")
]
SystemOption = Annotated[str | None, typer.Option(help="Your system prompt, for rows that have none of their own.")]
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 or mps. [default: a GPU if available]")]
DtypeOption = Annotated[DtypeName | None, typer.Option(help="[default: float32 on a CPU, else bfloat16]")]
CacheOption = Annotated[
    Path | None, typer.Option(help="The activation cache directory. [default: ~/.cache/promptweir/activations]")
]
ReportPathOption = Annotated[Path, typer.Option("--out", help="An .html file, or a directory for report.html.")]

_LOG_INTERVAL_S = 20


@commands.command("fit", cls=options.RayOptionCommand)
def run_fit_command(
    llm: LlmOption,
    output_path: Annotated[Path, typer.Option("--out", help="The directory to write the probe to.")],
    data: DataOption = None,
    extra_files: DataArguments = None,
    method: Annotated[
        Literal["default", "paper"], typer.Option(help="paper is GUARD-SLM as published, for comparison.")
    ] = "default",
    false_positive_rate: Annotated[
        float | None,
        typer.Option(help="The fraction of harmless prompts that may be blocked. [default: 0.02, given enough rows]"),
    ] = None,
    layers: LayersOption = None,
    system: SystemOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    verify: Annotated[
        DtypeName | None, typer.Option(help="Also allow this precision, if verdicts on a sample stay the same.")
    ] = None,
    cache: CacheOption = None,
    column: options.Column = None,
    format: options.FileFormat = None,
    encoding: options.Encoding = None,
    mirror: MirrorOption = None,
    ray: options.Ray = None,
) -> None:
    """Fit a probe for a language model. An interrupted run resumes from the cache.

    Rows that share a `group` column stay on one side of the split, and a `split` column overrides it.
    """
    require_extra("probe", "torch", "transformers", "sklearn")
    from promptweir.probe.model import validate_output_directory

    validate_output_directory(output_path)
    rows = _open_rows([*(data or ()), *(extra_files or ())], column, format, encoding, mirror, system)
    backend = _load_backend(llm, device, dtype)

    from promptweir.probe.training.activation_cache import ActivationCache
    from promptweir.probe.training.examples import add_system_prompt, collect_examples
    from promptweir.probe.training.fit import VERIFICATION_ROW_COUNT, fit_probe, select_pooling, verify_precision
    from promptweir.probe.training.svm import PAPER_MAX_TOKENS

    sample: list[InputRow] = []
    pooling = select_pooling(backend, method, layers or ())
    with open_ray_executor(ray) as executor, ActivationCache(backend, pooling, cache, executor) as activation_cache:
        max_tokens = PAPER_MAX_TOKENS if method == "paper" else None
        dataset = collect_examples(
            _collect_reservoir_sample(rows, sample, VERIFICATION_ROW_COUNT),
            activation_cache,
            max_tokens=max_tokens,
            system_prompt=system,
        )
        _print_dataset_summary(dataset)
        with _track_extraction() as on_progress:
            probe = fit_probe(
                activation_cache, dataset.examples, false_positive_rate=false_positive_rate, on_progress=on_progress
            )
        if verify:
            sample = [replace(row, text=add_system_prompt(row.text, system)) for row in sample]
            probe = verify_precision(probe, activation_cache, _load_backend(llm, device, verify), sample)
    probe.save(output_path)
    _print_probe_summary(probe, is_rate_explicit=false_positive_rate is not None)
    print(
        escape_unprintable(
            f"Wrote {output_path}. Load it with GuardedModel.from_pretrained({llm!r}, probe={str(output_path)!r})."
        )
    )


@commands.command("analyze", cls=options.RayOptionCommand)
def run_analyze_command(
    llm: LlmOption,
    output_path: ReportPathOption = Path("layers.html"),
    data: DataOption = None,
    extra_files: DataArguments = None,
    test: Annotated[
        list[Path] | None, typer.Option(help="Rows to test on. Repeat for several. [default: a quarter of --data]")
    ] = None,
    layers: LayersOption = None,
    points: Annotated[int, typer.Option(min=10, help="The maximum number of rows in each t-SNE plot.")] = 600,
    system: SystemOption = None,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
    cache: CacheOption = None,
    column: options.Column = None,
    format: options.FileFormat = None,
    encoding: options.Encoding = None,
    mirror: MirrorOption = None,
    ray: options.Ray = None,
) -> None:
    """Report what each layer detects, by attack family, with false positives and t-SNE maps.

    Columns named family and source give the breakdowns. The figures are also written beside the page, as JSON.
    """
    require_extra("probe", "torch", "transformers", "sklearn", "matplotlib")
    report_path = output_path if output_path.suffix.lower() in (".html", ".htm") else output_path / "report.html"
    try:
        report_path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot write {report_path}: {error.strerror}.") from None
    files = [*(data or ()), *(extra_files or ())]
    if report_path.with_suffix(".json").resolve() in {path.resolve() for path in (*files, *(test or ()))}:
        raise typer.BadParameter(f"{report_path.with_suffix('.json')} would be overwritten. Choose another --out.")
    rows = _open_rows(files, column, format, encoding, mirror, system)
    test_rows = _open_rows(test, column, format, encoding, mirror, system) if test else None
    backend = _load_backend(llm, device, dtype)

    from promptweir.probe.analysis.layers import analyze_layers, sample_plot_examples
    from promptweir.probe.analysis.report import select_best_layer, write_report
    from promptweir.probe.training.activation_cache import ActivationCache
    from promptweir.probe.training.examples import collect_examples, require_both_labels, split_examples
    from promptweir.probe.training.fit import select_pooling
    from promptweir.probe.training.svm import PAPER_MAX_TOKENS

    pooling = select_pooling(backend, "paper", layers or ())
    with open_ray_executor(ray) as executor, ActivationCache(backend, pooling, cache, executor) as activation_cache:
        dataset = collect_examples(rows, activation_cache, max_tokens=PAPER_MAX_TOKENS, system_prompt=system)
        _print_dataset_summary(dataset)
        if test_rows is None:
            training, test_examples = split_examples(dataset.examples)
        else:
            test_dataset = collect_examples(
                test_rows, activation_cache, max_tokens=PAPER_MAX_TOKENS, system_prompt=system
            )
            _print_dataset_summary(test_dataset, "test rows")
            dataset.too_long_by_family += test_dataset.too_long_by_family
            test_examples, test_keys = test_dataset.examples, {example.key for example in test_dataset.examples}
            training = [example for example in dataset.examples if example.key not in test_keys]
            require_both_labels(training, "training")
            require_both_labels(test_examples, "testing")
        with _track_extraction() as on_progress:
            activation_cache.extract_pending_activations(on_progress)
        plot_examples = sample_plot_examples(test_examples, points)
        results = list(
            track_progress(analyze_layers(activation_cache, training, test_examples, plot_examples), "layers")
        )
    write_report(
        report_path, backend.name, results, training=training, points=plot_examples, too_long=dataset.too_long_by_family
    )
    best = select_best_layer(results)
    print(f"Best layer: {best.layer}. Attacks blocked: {best.detection}. Harmless: {best.false_positives}.")
    print(escape_unprintable(f"Wrote {report_path} and {report_path.with_suffix('.json')}."))


def _open_rows(
    files: list[Path],
    column: str | None,
    format: InputFormat | None,
    encoding: str | None,
    mirror: str | None,
    system: str | None,
) -> Iterable[InputRow]:
    """Raise for a missing file or a failed download now, before the model is loaded."""
    if missing_paths := [path for path in files if str(path) != "-" and not path.exists()]:
        raise DataError(f"{missing_paths[0]}: No such file.")
    if files:
        return track_progress(read_files(files, column=column, format=format, encoding=encoding))
    from promptweir.probe.training.default_dataset import DEFAULT_DATASET_LIMITS, generate_default_rows

    for name in DEFAULT_DATASET_LIMITS:
        download_dataset_with_status(name, mirror)
    return generate_default_rows(mirror=mirror, vary_system_prompt=system is None)


def _load_backend(llm: str, device: str | None, dtype: str | None) -> "ProbeBackend":
    from transformers.utils.logging import disable_progress_bar

    from promptweir.probe.backends import load_backend

    if not sys.stderr.isatty():
        disable_progress_bar()  # type: ignore[no-untyped-call]
    return load_backend(llm, device=device, dtype=dtype)


def _collect_reservoir_sample(rows: Iterable[InputRow], sample: list[InputRow], size: int) -> Iterator[InputRow]:
    """Yield `rows`, and fill `sample` with a uniform sample of at most `size` of them."""
    rng = random.Random(0)
    for index, row in enumerate(rows):
        if (slot := index if index < size else rng.randint(0, index)) < size:
            sample[slot : slot + 1] = [row]
        yield row


@contextmanager
def _track_extraction() -> Iterator["ProgressCallback"]:
    """Show a progress bar on a terminal. Otherwise log a line every `_LOG_INTERVAL_S` seconds."""
    from rich.progress import Progress

    start_time = last_log_time = time.monotonic()
    with Progress(console=create_console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Reading activations", total=None)

        def update_progress(completed_tokens: int, total: int) -> None:
            nonlocal last_log_time
            bar.update(
                task,
                completed=completed_tokens,
                total=total,
                description="Reading activations" if completed_tokens < total else "Fitting",
            )
            if (
                bar.disable
                and completed_tokens
                and (completed_tokens == total or time.monotonic() - last_log_time > _LOG_INTERVAL_S)
            ):
                last_log_time = time.monotonic()
                remaining_time = timedelta(
                    seconds=round((last_log_time - start_time) * (total - completed_tokens) / completed_tokens)
                )
                print(
                    f"Read {completed_tokens:,} of {total:,} tokens, {remaining_time} left", file=sys.stderr, flush=True
                )

        yield update_progress


def _print_dataset_summary(dataset: "ProbeDataset", noun: str = "rows") -> None:
    attack_count = sum(example.label for example in dataset.examples)
    row_count, too_long_count = len(dataset.examples), dataset.too_long_by_family.total()
    print(f"{row_count:,} {noun}: {attack_count:,} attacks and {row_count - attack_count:,} harmless.", flush=True)
    if too_long_count or dataset.duplicate_count:
        print(f"Excluded: {too_long_count:,} over the token limit, and {dataset.duplicate_count:,} duplicates.")
    if dataset.conflicting_label_count:
        print(f"Also excluded: {dataset.conflicting_label_count:,} prompts that have both labels.")


def _print_probe_summary(probe: "Probe", *, is_rate_explicit: bool) -> None:
    from promptweir.evaluation.metrics import Rate
    from promptweir.evaluation.thresholds import compute_min_sample_size
    from promptweir.probe.training.fit import DEFAULT_FALSE_POSITIVE_RATE

    manifest, counts = probe.manifest, probe.manifest.validation
    assert counts
    rate = manifest.false_positive_rate
    summary = {
        "Layers": ", ".join(map(str, manifest.layers)),
        "Precisions": ", ".join(manifest.precisions),
        f"Blocked, of {counts.attacks:,} held-out attacks": Rate.from_counts(counts.attacks_blocked, counts.attacks),
        f"Blocked, of {counts.harmless:,} held-out harmless rows": Rate.from_counts(
            counts.harmless_blocked, counts.harmless
        ),
        "False positives on traffic like yours": f"at most {100 * rate:g}%" if rate else "not bounded",
    }
    print_table((manifest.version, ""), summary.items())
    if rate and rate > DEFAULT_FALSE_POSITIVE_RATE and not is_rate_explicit:
        print(
            f"To guarantee {DEFAULT_FALSE_POSITIVE_RATE:.0%}, "
            f"give at least {2 * compute_min_sample_size(DEFAULT_FALSE_POSITIVE_RATE)} harmless rows."
        )
