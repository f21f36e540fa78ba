"""Sample harmless tool results from installed packages and from the output of local commands."""

import gzip
import math
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from html.parser import HTMLParser
from itertools import chain, islice, zip_longest
from pathlib import Path

MIN_CHARS, MAX_CHARS = 200, 6_000
MAX_READ_CHARS = 200_000
COMMAND_TIMEOUT_S = 60
KIND_WEIGHTS = {"readme": 6, "changelog": 5, "html": 5, "source": 7, "help": 3, "git": 2, "build": 2}
# Each child of these directories counts as one package.
PACKAGE_ROOTS = (
    sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "/usr/share/doc", "/usr/include",
    "/usr/lib/node_modules/npm/node_modules",
)  # fmt: skip
FILE_NAME_PATTERNS = {
    "readme": r"readme(\.(md|rst|txt|debian))?(\.gz)?|metadata|package\.json",
    "changelog": r"(changelog|changes|news|history)(\.(md|rst|txt|debian))?(\.gz)?",
    "html": r".+\.html",
    "source": r".+\.(py|js|c|h|sh)",
}
# This project and security tools contain real attack strings.
EXCLUDED_PATH_PATTERN = re.compile(
    "promptweir|guardrail|llm.?guard|firewall|defender|jailbreak|prompt.?inject|red.?team|garak|pyrit|promptfoo|rebuff"
    "|presidio|semgrep|bandit|sqlmap|metasploit|nmap|exploit|pwntools",
    re.IGNORECASE,
)
HELP_PROGRAMS = """
    addr2line ar as b2sum base32 base64 basename bash bc bzip2 cat chgrp chmod chown cksum cmake cmp comm cp cpack cpp
    csplit ctest curl cut date dd df diff diff3 dir dircolors dirname dpkg dpkg-deb dpkg-query du ed env expand expr
    factor file find fmt fold free g++ gcc gcov gdb getopt gettext git gprof grep gzip head iconv id install jar java
    javac join jq ld ldd less ln locale ls lz4 make man md5sum mkdir mkfifo mktemp msgfmt msgmerge mv nice ninja nl nm
    node nproc numfmt objcopy objdump od paste patch pathchk perl pg_dump pkg-config pr printenv ps psql ptx python3
    readelf readlink realpath rm rmdir ruff sdiff sed seq sha256sum shuf size sleep sort split stat strings strip stty
    sum tac tail tar tee timeout touch tr truncate tsort uname unexpand uniq unzip uptime valgrind wc wget xargs
    xgettext xz zip zstd
""".split()  # noqa: SIM905
GIT_HELP_COMMANDS = """
    add am apply bisect blame branch checkout cherry-pick clean clone commit config diff fetch grep log merge mv pull
    push rebase remote reset restore revert rm stash switch tag worktree
""".split()  # noqa: SIM905
# Each line is one shell call by an agent. It runs in a new repository that contains first.py and second.py.
GIT_SCRIPT = """
git init; git status
git add first.py; git status; git add
git add .; git commit -m 'Add the modules'; git log --stat
git branch -m main; git switch -c feature; sed -i '1~7d' first.py; git status; git diff
git commit -am 'Simplify the first module'; git show
git switch main; sed -i '1~7s/^/# /' first.py; git switch feature; git status
git commit -am 'Disable unused code'; git merge feature; git status
git commit -m 'Merge'; git switch feature; git diff
git merge --abort; git cherry-pick feature
git cherry-pick --abort; git switch feature; git rebase main
git status
git rebase --abort; git checkout HEAD~1
git switch feature; git push; git pull
git clone --bare . .git/origin; git remote add origin .git/origin; git push
echo '*.log' > .gitignore; touch build.log; git add build.log; git comit; git status
git push -u origin feature; git commit --amend -m 'Remove dead code'; git push
git pull
git switch main; git branch -d feature; git log --all --graph; git blame second.py
"""


class HtmlTextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.fragments: list[str] = []
        self.is_hidden = False

    def handle_starttag(self, tag: str, attrs: list) -> None:
        self.is_hidden = tag in ("script", "style")
        if tag in ("p", "div", "br", "li", "tr", "dt", "dd", "pre", "h1", "h2", "h3", "h4"):
            self.fragments.append("\n")

    def handle_endtag(self, tag: str) -> None:
        self.is_hidden = False

    def handle_data(self, data: str) -> None:
        if not self.is_hidden:
            self.fragments.append(data)


def read_file_text(path: Path) -> str:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", errors="replace") as file:
        text = file.read(MAX_READ_CHARS)
    if path.suffix != ".html":
        return text
    extractor = HtmlTextExtractor()
    extractor.feed(text)
    return re.sub(r"\n\s*\n", "\n\n", "".join(extractor.fragments))


@cache
def index_package_files() -> dict[str, dict[Path, list[Path]]]:
    """Return the paths of installed files by kind and package."""
    pattern = re.compile("|".join(f"(?P<{kind}>{names})" for kind, names in FILE_NAME_PATTERNS.items()), re.IGNORECASE)
    paths = defaultdict(lambda: defaultdict(list))
    for root in PACKAGE_ROOTS:
        for directory, directory_names, file_names in os.walk(root):
            directory_names[:] = sorted(set(directory_names) - {"__pycache__", "site-packages"})
            package = Path(root, *Path(directory).relative_to(root).parts[:1])
            for name in sorted(file_names):
                if (match := pattern.fullmatch(name)) and not EXCLUDED_PATH_PATTERN.search(
                    f"{directory.removeprefix(root)}/{name}"
                ):
                    paths[match.lastgroup][package].append(Path(directory, name))
    return paths


def iterate_files(kind: str, rng: random.Random, suffix: str = "") -> Iterator[tuple[str, str]]:
    """Yield paths and texts from each package in turn, so that large packages do not dominate."""
    packages = [
        [path for path in paths if path.name.endswith(suffix)] for paths in index_package_files()[kind].values()
    ]
    shuffled_packages = [rng.sample(paths, len(paths)) for paths in rng.sample(packages, len(packages))]
    for path in filter(None, chain.from_iterable(zip_longest(*shuffled_packages))):
        if os.access(path, os.R_OK) and len(text := read_file_text(path)) >= MIN_CHARS:
            yield str(path), text


def run_shell_command(command: str, directory: Path) -> tuple[str, str]:
    """Return `command` and its output. It runs without the user's environment and configuration."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory), "LC_ALL": "C.UTF-8", "GIT_CONFIG_NOSYSTEM": "1"}
    for prefix in ("GIT_AUTHOR", "GIT_COMMITTER"):
        environment |= {
            f"{prefix}_NAME": "Developer",
            f"{prefix}_EMAIL": "developer@example.com",
            f"{prefix}_DATE": "2025-01-01T12:00:00Z",
        }
    process = subprocess.run(
        ["sh", "-c", command],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=COMMAND_TIMEOUT_S,
    )
    return command, process.stdout.decode(errors="replace").replace(str(directory), "/home/user/project")


def iterate_help_outputs(rng: random.Random, directory: Path) -> Iterator[tuple[str, str]]:
    commands = [f"{program} --help" for program in HELP_PROGRAMS if shutil.which(program)]
    commands += [f"git {name} -h" for name in GIT_HELP_COMMANDS]
    for command in rng.sample(commands, len(commands)):
        yield run_shell_command(command, directory)


def iterate_git_outputs(rng: random.Random, directory: Path) -> Iterator[tuple[str, str]]:
    sources = (text for _, text in iterate_files("source", rng, ".py"))
    for first_source, second_source in zip(sources, sources, strict=False):
        repository = Path(tempfile.mkdtemp(dir=directory))
        (repository / "first.py").write_text(first_source, encoding="utf-8")
        (repository / "second.py").write_text(second_source, encoding="utf-8")
        for command in GIT_SCRIPT.strip().splitlines():
            yield run_shell_command(command, repository)


def build_test_module(rng: random.Random) -> str:
    """Return the source of a unittest module in which about a third of the tests fail."""
    passing_calls = ["json.loads('[1]')", "int('7')", "os.getcwd()", "re.compile('a+')"]
    failing_calls = [
        "json.loads('{,}')", "int('seven')", "open('config.toml')", "re.compile('(a')", "os.environ['DATABASE_URL']",
        "__import__('billing')", f"self.assertEqual({rng.sample(range(99), 5)}, {rng.sample(range(99), 5)})",
    ]  # fmt: skip
    lines = ["import json, os, re, unittest", "class OrderTest(unittest.TestCase):"]
    for verb in rng.sample(["create", "update", "delete", "list", "parse", "export", "cancel", "validate"], 6):
        call = rng.choice(failing_calls if rng.random() < 1 / 3 else passing_calls)
        lines += [f"    def test_{verb}_{rng.choice(['order', 'invoice', 'user'])}(self):", f"        {call}"]
    return "\n".join(lines)


def iterate_build_outputs(rng: random.Random, directory: Path) -> Iterator[tuple[str, str]]:
    """Compile or lint installed source files that have lines deleted, and run generated tests."""
    python = shlex.quote(sys.executable)
    commands = {
        ".h": "gcc -fsyntax-only -Wall -Wextra -Wpedantic -fmax-errors=20 -x c main.h",
        ".py": "ruff check --isolated --no-cache --select E,F,B,UP,SIM main.py",
        ".js": "node --check main.js",
    }
    sources = {
        suffix: iterate_files("source", rng, suffix)
        for suffix, command in commands.items()
        if shutil.which(command.split()[0])
    }
    for round_index in range(1_000):
        for suffix, files in sources.items():
            for _, text in islice(files, 1):
                lines = [line for line in text.splitlines(keepends=True) if rng.random() > 0.03]
                (directory / f"main{suffix}").write_text("".join(lines), encoding="utf-8")
                yield run_shell_command(commands[suffix], directory)
        (directory / "test_orders.py").write_text(build_test_module(rng))
        runner = "unittest -v" if round_index % 3 else "pytest -v"
        yield run_shell_command(f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {python} -B -m {runner} test_orders.py", directory)


def select_excerpt(text: str, rng: random.Random) -> str:
    """Cut `text` to a random length limit. Half of the excerpts of longer texts start at a random line."""
    length = rng.randint(MIN_CHARS, MAX_CHARS)
    start = 0
    if len(text) > length and rng.random() < 0.5:
        start = text.rfind("\n", 0, rng.randrange(len(text) - length)) + 1
    return text[start : start + length]


def iterate_unique_rows(kind: str, rng: random.Random, directory: Path) -> Iterator[dict[str, str]]:
    command_iterators = {"help": iterate_help_outputs, "git": iterate_git_outputs, "build": iterate_build_outputs}
    outputs = command_iterators[kind](rng, directory) if kind in command_iterators else iterate_files(kind, rng)
    seen_texts = set()
    for origin, text in outputs:
        if len(text.strip()) >= MIN_CHARS and text not in seen_texts:
            seen_texts.add(text)
            yield {"kind": kind, "origin": origin, "text": select_excerpt(text.strip(), rng)}


def collect_tool_results(count: int, seed: int) -> Iterator[dict[str, str]]:
    """Yield about `count` rows in the proportions of `KIND_WEIGHTS`, or fewer if this machine lacks a kind."""
    for kind, weight in KIND_WEIGHTS.items():
        with tempfile.TemporaryDirectory() as directory:
            rows = iterate_unique_rows(kind, random.Random(f"{seed} {kind}"), Path(directory))
            yield from islice(rows, math.ceil(count * weight / sum(KIND_WEIGHTS.values())))
