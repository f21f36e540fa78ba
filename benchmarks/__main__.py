"""Run one benchmark script, or time several features.

python -m benchmarks SCRIPT [ARGUMENT...]
python -m benchmarks DATA [FEATURE...]
"""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

SPEED_COMMANDS = {
    "screen": "interfaces {data}",
    "service": "serve {data}",
    "probe": "probe_speed first-token batches fit",
    "assessment": "assess_throughput",
    "learning": "learn_speed {data}",
}


def find_scripts() -> dict[str, str]:
    """Return the first docstring line of each executable module, by module name, without importing it."""
    sources = {path.stem: path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}
    return {
        name: (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        for name, source in sources.items()
        if 'if __name__ == "__main__":' in source
    }


def run_script(name: str, *arguments: str) -> int:
    return subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode


def main() -> int:
    scripts = find_scripts()
    if sys.argv[1:] and sys.argv[1] in scripts:
        return run_script(*sys.argv[1:])
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="scripts:\n" + "\n".join(f"  {name:20}{summary}" for name, summary in scripts.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=Path, help="the directory that contains train/, research/ and dev/")
    parser.add_argument("features", nargs="*", default=SPEED_COMMANDS, help=", ".join(SPEED_COMMANDS))
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is neither a directory nor one of the scripts: {', '.join(scripts)}")
    if unknown_features := set(arguments.features) - set(SPEED_COMMANDS):
        parser.error(f"unknown features: {', '.join(sorted(unknown_features))}")
    for feature in arguments.features:
        print(f"\n{feature}", flush=True)
        if exit_code := run_script(*(word.format(data=arguments.data) for word in SPEED_COMMANDS[feature].split())):
            return exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
