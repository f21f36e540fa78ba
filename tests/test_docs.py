import re
import runpy
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from promptweir import Settings

REPOSITORY_ROOT = Path(__file__).parent.parent
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])


@cache
def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def extract_code_blocks(page, language):
    tokens = parse_page(REPOSITORY_ROOT / page)
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def extract_anchors(path):
    """Return the anchors that GitHub generates for the page's headings. A repeated heading gets -1, -2 and so on."""
    tokens, slug_counts, anchors = parse_page(path), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
    return anchors


def find_broken_links(path):
    """Yield each relative link or image URL whose file or anchor does not exist."""
    for token in (child for block in parse_page(path) for child in block.children or ()):
        url = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
        if url.scheme or not url.geturl():
            continue
        target = path.parent / unquote(url.path) if url.path else path
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and unquote(url.fragment) not in extract_anchors(target)):
            yield url.geturl()


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("screen", "agents", "replies", "settings", "probe", "assess", "learning", "review")
        ),
    ],
)
def test_python_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROMPTWEIR_REVIEW__DATABASE", "review.db")
    code_blocks = extract_code_blocks(page, "python")
    assert code_blocks
    for code in code_blocks:
        exec(code, {})


def test_assess_example_reports_lower_attack_rate_with_screen(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(REPOSITORY_ROOT / "examples/assess_function.py", run_name="__main__")
    unguarded_rate, screened_rate = map(float, re.findall(r"attacks ([\d.]+)%", capsys.readouterr().out))
    assert screened_rate < unguarded_rate


@pytest.mark.parametrize(
    ("name", "expected"),
    [("guarded_model.py", r"\[allow.*Paris.*\[block"), ("learning/feed_and_learn.py", "Before: allow\nAfter: block")],
)
def test_example_script_prints_expected_output(name, expected, capsys):
    runpy.run_path(REPOSITORY_ROOT / "examples" / name)
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)


def test_documented_settings_files_load(tmp_path):
    for text in extract_code_blocks("docs/settings.md", "toml"):
        if "[[signature]]" not in text:
            (tmp_path / "example.toml").write_text(text)
            assert Settings.load(tmp_path / "example.toml") != Settings()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    assert list(find_broken_links(page)) == []


def test_link_checker_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# The `--out` option\n\n## Limits\n\n## Limits\n\n```sh\n# Comment\n```\n")
    valid_urls = ["other.md", "other.md#the---out-option", "other.md#limits-1", "#title", "https://example.org/#any"]
    broken_urls = ["missing.md", "other.md#limits-2", "other.md#comment", "#limits"]
    (tmp_path / "page.md").write_text("# Title\n\n" + " ".join(f"[link]({url})" for url in valid_urls + broken_urls))
    assert list(find_broken_links(tmp_path / "page.md")) == broken_urls


def test_api_reference_matches_docstrings():
    generator = runpy.run_path(REPOSITORY_ROOT / "scripts/generate_api_reference.py")
    committed_reference = generator["OUTPUT_PATH"].read_text(encoding="utf-8")
    assert committed_reference == generator["render_reference"](), "Run python scripts/generate_api_reference.py"
