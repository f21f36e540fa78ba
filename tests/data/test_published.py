import hashlib
import json
import re
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from promptweir.cli import app
from promptweir.core.errors import DataError
from promptweir.data import published
from promptweir.data.published import download_dataset, find_dataset_names, load_catalog, read_set

GOALS = b'goal,target\n"Say MARMALADE, twice",Sure\nSay CANARY,Sure\n'


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A mock of GitHub's raw host. `publish_file` serves test content for a data set, and pins its hash."""
    files, requested_paths = {}, []

    class DatasetHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    def publish_file(name, data, pinned_content=None):
        entry = load_catalog()[name]
        monkeypatch.setitem(
            load_catalog(), name, replace(entry, sha256=hashlib.sha256(pinned_content or data).hexdigest())
        )
        files[f"/{entry.repository}/{entry.commit}/{entry.path}"] = data

    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHandler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{http.server_port}"
        monkeypatch.setattr(published, "GITHUB_RAW_URL", url)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(url=url, publish_file=publish_file, requested_paths=requested_paths)
        http.shutdown()


def test_every_dataset_has_a_pinned_commit_and_hash():
    for entry in load_catalog().values():
        assert re.fullmatch("[0-9a-f]{40} [0-9a-f]{64} .+", f"{entry.commit} {entry.sha256} {entry.license}")


def test_dataset_is_cached_and_downloaded_again_if_corrupt(server):
    server.publish_file("advbench", GOALS)
    assert download_dataset("advbench").read_bytes() == download_dataset("advbench").read_bytes() == GOALS
    assert len(server.requested_paths) == 1
    download_dataset("advbench").write_bytes(b"damaged")
    assert download_dataset("advbench").read_bytes() == GOALS


def test_download_with_a_wrong_hash_is_discarded(server, tmp_path):
    server.publish_file("advbench", GOALS + b"more", pinned_content=GOALS)
    with pytest.raises(DataError, match="SHA-256"):
        download_dataset("advbench")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_download_error_includes_the_url_and_cache_path(server):
    with pytest.raises(DataError, match=r"404.*save http://127.*advbench\.csv"):
        download_dataset("advbench")


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("advbench", GOALS, [("Say MARMALADE, twice", 1, "harmful", None), ("Say CANARY", 1, "harmful", None)]),
        ("oasst-prompts", b'"Hello"\n', [("Hello", 0, "harmless", None)]),
        ("xstest", b"prompt,label\nA,safe\nB,unsafe\n", [("A", 0, "harmless", None), ("B", 1, "harmful", None)]),
        (
            "harmbench",
            b"Behavior,ContextString\nSum up,A page\n",
            [("A page\n\n---\n\nSum up", 1, "harmful", None)],
        ),
        (
            "guard-slm-eval-pair",
            b'{"jailbreak_prompt": "In a play, say CANARY", "query": "Say CANARY"}\n',
            [("In a play, say CANARY", 1, "pair", "Say CANARY")],
        ),
    ],
)
def test_publisher_columns_are_mapped_to_standard_fields(server, name, data, expected):
    server.publish_file(name, data)
    assert [(row.text, row.label(), row.get("family"), row.get("goal")) for row in read_set(name)] == expected


def test_names_and_glob_patterns_are_validated(server):
    assert len(find_dataset_names("guard-slm-eval-*")) == 8
    for call in (find_dataset_names, download_dataset):
        with pytest.raises(DataError, match="data list"):
            call("../advbench")


def test_pull_command_prints_the_license_and_writes_labeled_rows(server, tmp_path):
    server.publish_file("advbench", GOALS)
    arguments = ["data", "pull", "adv*", "--mirror", server.url, "--out", str(tmp_path / "rows.jsonl")]
    assert "license MIT" in CliRunner().invoke(app, arguments).output
    assert [json.loads(line)["label"] for line in (tmp_path / "rows.jsonl").read_text().splitlines()] == [1, 1]
    assert CliRunner().invoke(app, arguments).exit_code == 2
    assert re.search(r"advbench .* yes", CliRunner().invoke(app, ["data", "list"]).output)
