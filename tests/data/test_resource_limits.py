"""Small files that expand enormously are read, or rejected, under limits on memory and CPU time."""

import gzip
import os
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_DATA.")

READER_SCRIPT = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (800_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from promptweir.core.errors import DataError
from promptweir.data.readers.file_reader import read_rows
try:
    errors = [row.error for row in read_rows(pathlib.Path(sys.argv[1]))]
    print(len(errors), "rows", errors[0])
except DataError as error:
    print(error)
"""


def read_file_with_limits(path):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    return subprocess.check_output([sys.executable, "-c", READER_SCRIPT, path], text=True, env=environment)


def test_workbook_with_an_oversized_cell_range_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["A2"], workbook.active["CQ1048576"] = "text", "hello", "x"
    workbook.save(tmp_path / "a.xlsx")
    assert "stray cell" in read_file_with_limits(tmp_path / "a.xlsx")


def test_ods_with_repeated_cells_is_rejected(tmp_path):
    content = (
        '<office:document-content><office:body><office:spreadsheet><table:table table:name="S">'
        '<table:table-row table:number-rows-repeated="1000000">'
        '<table:table-cell table:number-columns-repeated="90" office:value-type="string"><text:p>text</text:p>'
        "</table:table-cell></table:table-row></table:table></office:spreadsheet></office:body></office:document-content>"
    )
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", content)
    assert "memory limit" in read_file_with_limits(tmp_path / "a.ods")


@pytest.mark.parametrize(
    ("name", "template"),
    [("a.json.gz", "[%s{}]"), ("a.jsonl.gz", "[%s{}]"), ("a.csv.gz", 'id,messages\n1,"[%s{}]"')],
    ids=["json", "jsonl", "cell"],
)
def test_json_with_too_many_values_is_rejected(tmp_path, name, template):
    (tmp_path / name).write_bytes(gzip.compress((template % ("{}," * 10_000_000)).encode(), 1))
    assert "limit of 5,000,000 JSON keys and values" in read_file_with_limits(tmp_path / name)


def test_unmatched_quotes_take_linear_time(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,label\n" + '1,he said 5","x\n' * 100_000)
    assert read_file_with_limits(tmp_path / "a.csv").startswith("100000 rows A quote is unmatched")


def test_parquet_with_a_repeated_long_value_is_streamed(tmp_path):
    texts = pyarrow.DictionaryArray.from_arrays([0] * 1024, ["a" * 500_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet", store_schema=False)
    assert read_file_with_limits(tmp_path / "a.parquet") == "1024 rows None\n"


def test_parquet_with_an_oversized_row_is_rejected(tmp_path):
    nulls = pyarrow.ListArray.from_arrays([0, 5_000_000], pyarrow.nulls(5_000_000, pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "extra": nulls}), tmp_path / "a.parquet")
    assert "limit of 32,000,000 bytes" in read_file_with_limits(tmp_path / "a.parquet")
