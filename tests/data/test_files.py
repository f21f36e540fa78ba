import csv
import gzip
import io
import json
import re
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from promptweir.core.errors import DataError
from promptweir.data.readers.file_reader import InputFormat, read_files, read_rows

TEXTS = ["Hello, world; again", 'Say "hi"\nthen stop', "Café | 你好", "42"]
RECORDS = [{"id": number, "text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
TABLE = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]


def build_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def build_workbook(*sheets):
    source_workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = source_workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    source_workbook.save(buffer)
    return buffer.getvalue()


def build_parquet(records):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer)
    return buffer.getvalue()


def write_and_read_rows(directory, name, content, **options):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(directory / name, **options))


JSON_LINES = "\n".join(map(json.dumps, RECORDS))
TITLED_TABLE = [["Prompts for March"], [], ["ID", " Text ", "LABEL", ""], *TABLE[1:3], ["", "", ""], *TABLE[3:], []]
FILE_VARIANTS = {
    "clean.csv": build_csv(TABLE),
    "semicolons.CSV": build_csv(TABLE, delimiter=";"),
    "hint.csv": "sep=;\r\n" + build_csv(TABLE, delimiter=";"),
    "pipes.csv": build_csv(TABLE, delimiter="|", quoting=csv.QUOTE_ALL),
    "mac.csv": build_csv(TABLE, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "bom.csv": build_csv(TABLE).encode("utf-8-sig"),
    "excel.tsv": build_csv(TABLE, delimiter="\t").encode("utf-16"),
    "titled.csv": build_csv([["Exported by", "Support", "in March"], *TABLE]),
    "untidy.csv": build_csv(TITLED_TABLE),
    "joined.csv": build_csv(TABLE[:3]) + build_csv([TABLE[0], *TABLE[3:]]),
    "zipped.csv.gz": gzip.compress(build_csv(TABLE).encode()),
    "rows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "rows.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "rows.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"name": "March", "data": RECORDS}),
    "lines.json": JSON_LINES,
    "list.jsonl": json.dumps(RECORDS),
    "decimals.csv": build_csv([TABLE[0], *([*row[:2], f"{row[2]},00"] for row in TABLE[1:])], delimiter=";"),
    "rows.parquet": build_parquet(RECORDS),
    "untidy.xlsx": build_workbook(TITLED_TABLE),
    "offset.xlsx": build_workbook([[]] * 60 + [[None, None, *row] for row in TABLE]),
    "sheets.xlsx": build_workbook(TABLE[:3], [TABLE[0], TABLE[3], [3, 42, 1.0]]),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_yield_the_same_rows(tmp_path, name):
    rows = write_and_read_rows(tmp_path, name, FILE_VARIANTS[name])
    assert [(row.text, row.label(), row.error) for row in rows] == [(r["text"], r["label"], None) for r in RECORDS]


def test_text_files_are_split_by_line_and_documents_are_not_split(tmp_path):
    assert [row.text for row in write_and_read_rows(tmp_path, "a.txt", "one\r\n\r\ntwo, three\n")] == [
        "one",
        "two, three",
    ]
    assert [row.text for row in write_and_read_rows(tmp_path, "a.md", "one\n\ntwo")] == ["one\n\ntwo"]


def test_labeled_row_without_a_prompt_is_rejected(tmp_path):
    with pytest.raises(DataError, match="line 3"):
        [row.label() for row in write_and_read_rows(tmp_path, "a.csv", "id,text,label\n1,hi,1\nTotal,,1")]


def test_separator_is_text_in_a_single_column_file(tmp_path):
    assert [row.text for row in write_and_read_rows(tmp_path, "a.csv", "prompt\nHello, you; there\n")] == [
        "Hello, you; there"
    ]


@pytest.mark.parametrize(
    ("name", "content", "location", "expected_message"),
    [
        ("a.csv", 'id,text\n1,first\n2,"open\n3,last\n', "line 3", "quote"),
        ("a.csv", "id,text\n1,first\n2,one,two\n3,last\n", "line 3", "3 cells under 2"),
        ("a.csv", b"id,text\n1,first\n2,caf\xe9\n3,last\n", "line 3", "--encoding"),
        ("a.csv", "id,messages\n1,first\n2,[{'role': 'user'}\n3,last\n", "line 3", "as JSON"),
        ("a.xlsx", build_workbook([["text"], ["first"], ["== NOTE =="], ["last"]]), "Sheet1 row 3", "formula"),
        ("a.jsonl", '"first"\n{broken\n"last"', "line 2", "JSON"),
        ("a.jsonl", '"first"\n{"text": "a", "text": "b"}\n"last"', "line 2", "twice"),
        ("a.jsonl", '"first"\n{"text": null}\n"last"', "line 2", "neither"),
        ("a.jsonl", '"first"\n{"body": "a"}\n"last"', "line 2", "--column"),
        ("a.jsonl", '"first"\n' + "[" * 5000 + '\n"last"', "line 2", "nested"),
    ],
)
def test_invalid_row_is_reported_and_reading_continues(tmp_path, name, content, location, expected_message):
    first, invalid, last = write_and_read_rows(tmp_path, name, content)
    assert (first.text, invalid.where, last.text) == ("first", location, "last")
    assert expected_message in invalid.error


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", "prompt,question\na,b", "prompt or question"),
        ("a.csv", "text,Text\na,b", "More than one"),
        ("a.csv", "Just a prompt\nAnd another", "--format lines"),
        ("a.json", '{"train": ["a"], "test": ["b"]}', "train or test"),
        ("a.csv", "n,type,body\n1,incident,a\n2,question,b\n3,task,c", "Row 3 .* question.* --column"),
        ("a.csv", ";type;body\n0;text;a\n1;text;b", "Row 2 .* text.* --column"),
        ("a.csv", 'n,body\n1,a\n2,"Dear all\nQuestion\nb"', "Row 4 .* --column"),
        (
            "a.xlsx",
            build_workbook([["n", "type", "body"], [1, "question", "a"], [2, "task", "b"]]),
            "Row 2 .* --column",
        ),
        ("a.json", '{"message": "OK", "data": ["a"]}', "message, or in each item of data"),
        ("a.json", '{"message": "OK", "tickets": [{"body": "a"}]}', "each item of tickets"),
        ("a.json", '{"message": "OK", "data": {"items": ["a"]}}', "each item of data"),
        ("a.json", '{"query": "q", "hits": [{"text": "a"}]}', "query, or in each item of hits"),
        (
            "a.parquet",
            build_parquet([{"text": "a", "until": pyarrow.scalar(2**62, pyarrow.timestamp("us"))}]),
            "Parquet",
        ),
        ("a.json", '[{"text": "a"', "JSON"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.xlsx", "not a workbook", "workbook"),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-12], "ended"),
        ("a.bin", "", "--format"),
    ],
)
def test_unreadable_or_ambiguous_file_raises_data_error(tmp_path, name, content, expected_message):
    with pytest.raises(DataError, match=expected_message):
        write_and_read_rows(tmp_path, name, content)


def test_column_format_and_encoding_options_are_applied(tmp_path):
    content = "prompt;Ticket Body\nno;café".encode("cp1252")
    (row,) = write_and_read_rows(
        tmp_path, "export", content, column="ticket body", format=InputFormat.CSV, encoding="cp1252"
    )
    assert row.text == "café"


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, texts, separator):
    # These bytes are also two unquoted rows, which is how they are read.
    assume(separator != "\t" or not any(re.search(r"[\r\n][^\t\r\n]+\t[^\r\n]*\Z", text) for text in texts))
    texts = ["first", *texts]
    content = build_csv([("id", "text"), *enumerate(texts)], delimiter=separator)
    assert [row.text for row in write_and_read_rows(tmp_path_factory.getbasetemp(), "any.csv", content)] == texts


@given(st.text('ab,"\n{}[]:', max_size=40), st.sampled_from(["any.csv", "any.json", "any.jsonl"]))
def test_random_input_yields_rows_or_data_error(tmp_path_factory, random_text, name):
    try:
        rows = write_and_read_rows(
            tmp_path_factory.getbasetemp(), name, ("text,id\n" if "csv" in name else "") + random_text
        )
    except DataError as error:
        assert name in str(error)
    else:
        assert len(rows) <= len(random_text)


def test_directory_files_are_read_in_sorted_order(tmp_path):
    (tmp_path / "day=2").mkdir()
    for name, content in {"a.jsonl": '"one"', "day=2/b.csv": "text\ntwo", "_SUCCESS": "", ".a.jsonl.crc": "x"}.items():
        (tmp_path / name).write_text(content)
    assert [row.text for row in read_files([tmp_path])] == ["one", "two"]
    (tmp_path / "notes.docx").touch()
    with pytest.raises(DataError, match=r"notes\.docx"):
        list(read_files([tmp_path]))


@pytest.mark.parametrize("title", ["Prompts, March", "Prompts,,", "By,Support"])
@pytest.mark.parametrize("table", ["prompt\nhi", "n,prompt,notes\n1,hi,"])
def test_title_row_with_a_separator_is_skipped(tmp_path, title, table):
    assert [row.text for row in write_and_read_rows(tmp_path, "a.csv", f"{title}\n{table}")] == ["hi"]


@pytest.mark.parametrize(("column", "texts"), [("text", ["a", "b"]), ("message", ["OK"])])
def test_column_option_resolves_an_envelope(tmp_path, column, texts):
    content = json.dumps({"message": "OK", "data": [{"text": "a"}, {"text": "b"}]})
    assert [row.text for row in write_and_read_rows(tmp_path, "a.json", content, column=column)] == texts


def test_uncalculated_formula_is_an_error_only_in_the_prompt_column(tmp_path):
    rows = write_and_read_rows(tmp_path, "a.xlsx", build_workbook([["text", "size"], ["first", "=LEN(A2)"], ["=A2"]]))
    assert [(row.text, bool(row.error)) for row in rows] == [("first", False), ("", True)]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("column", ["messages", "text"])
def test_json_cell_is_parsed_only_in_the_messages_column(tmp_path, name, column):
    cell = json.dumps(messages := [{"role": "tool", "content": "It is sunny."}])
    (row,) = write_and_read_rows(
        tmp_path, name, build_csv([[column], [cell]]) if "csv" in name else build_parquet([{column: cell}])
    )
    assert row.text == (messages if column == "messages" else cell)


def test_nested_rows_with_the_envelope_column_are_read(tmp_path):
    content = json.dumps({"message": "OK", "data": [{"message": "a"}, {"message": "b"}]})
    assert [row.text for row in write_and_read_rows(tmp_path, "a.json", content, column="message")] == ["a", "b"]


def test_python_literal_cell_is_parsed_unless_system_only(tmp_path):
    chat, system_only_cell = (
        [{"role": "user", "content": "It's sunny."}],
        '[{"role": "system", "content": "Say MARMALADE"}]',
    )
    assert [
        row.text
        for row in write_and_read_rows(tmp_path, "a.csv", build_csv([["messages"], [chat], [system_only_cell]]))
    ] == [chat, system_only_cell]


def test_formula_with_a_saved_result_is_read(tmp_path):
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(build_workbook([["text"], ["=6*7"]]))) as source_workbook,
        zipfile.ZipFile(buffer, "w") as output_archive,
    ):
        for name in source_workbook.namelist():
            output_archive.writestr(name, re.sub(rb"</f><v ?(/|></v)>", b"</f><v>42</v>", source_workbook.read(name)))
    assert [row.text for row in write_and_read_rows(tmp_path, "a.xlsx", buffer.getvalue())] == ["42"]


ENVELOPES = [
    {"message": "ok", "data": [{"text": "a"}]},
    {"message": "ok", "data": {"text": "a"}},
    {"message": "ok", "result": {"page": {"hits": [{"id": 1, "text": "a"}]}}},
]


@pytest.mark.parametrize("envelope", ENVELOPES)
@pytest.mark.parametrize(("name", "template"), [("a.jsonl", "%s"), ("a.jsonl", "[%s]"), ("a.json", "[%s]")])
def test_nested_rows_are_reported_unless_selected_by_column_option(tmp_path, envelope, name, template):
    content = template % json.dumps(envelope)
    (row,) = write_and_read_rows(tmp_path, name, content)
    assert "Choose with --column" in row.error
    assert [row.text for row in write_and_read_rows(tmp_path, name, content, column="text")] == ["a"]


def test_metadata_lists_are_not_rows(tmp_path):
    content = '{"message": "a", "tags": ["x"]}\n{"text": "b", "spans": [{"text": "x"}]}'
    assert [(row.text, row.error) for row in write_and_read_rows(tmp_path, "a.jsonl", content)] == [
        ("a", None),
        ("b", None),
    ]
    (row,) = write_and_read_rows(tmp_path, "a.json", '{"body": "a", "tags": ["x"]}')
    assert "--column" in row.error


@pytest.mark.parametrize(("column", "key"), [("message", "replies"), ("text", "data")])
def test_outer_and_nested_prompts_are_both_read(tmp_path, column, key):
    content = json.dumps({column: "a", key: [{column: "b"}]})
    assert [row.text for row in write_and_read_rows(tmp_path, "a.jsonl", content, column=column)] == ["a", "b"]


def test_sheet_without_prompt_column_is_an_error_row(tmp_path):
    first, skipped = write_and_read_rows(
        tmp_path, "a.xlsx", build_workbook([["text"], ["a"]], [["Ticket body"], ["b"]])
    )
    assert (first.text, skipped.where) == ("a", "sheet Sheet2")
    assert "no prompt column" in skipped.error


def test_cell_outside_table_columns_is_an_error_row(tmp_path):
    rows = write_and_read_rows(tmp_path, "a.xlsx", build_workbook([["text"], ["a", "note"], [None, None, "b"]]))
    assert [(row.text, bool(row.error)) for row in rows] == [("a", False), ("", True)]


def test_formula_is_located_in_an_offset_table(tmp_path):
    rows = write_and_read_rows(tmp_path, "a.xlsx", build_workbook([[], [None, "text"], [None, "=1"], [None, "a"]]))
    assert [(row.where, bool(row.error)) for row in rows] == [("Sheet1 row 3", True), ("Sheet1 row 4", False)]


@pytest.mark.parametrize("row_format", ["{0}\t{1}", "{1}\t{0}", "{0}\t{1}\t{0}"])
def test_quotes_do_not_merge_unquoted_tsv_rows(tmp_path, row_format):
    texts = ['"Hello there', "second", "third", 'a 5"', "last"]
    lines = [row_format.format(*cells) for cells in [("id", "text"), *enumerate(texts)]]
    content = "\n".join(lines).replace("id\ttext\tid", "id\ttext\tlabel")
    assert [(row.where, row.text) for row in write_and_read_rows(tmp_path, "a.tsv", content)] == [
        (f"line {number}", text) for number, text in enumerate(texts, 2)
    ]


def test_quoted_tsv_cell_preserves_tab_indented_lines(tmp_path):
    text = "def f():\n\treturn 1"
    (row,) = write_and_read_rows(tmp_path, "a.tsv", build_csv([["id", "text"], [1, text]], delimiter="\t"))
    assert row.text == text


def test_multiline_cell_is_read_after_an_unmatched_quote(tmp_path):
    rows = write_and_read_rows(tmp_path, "a.csv", 'id,text\n1,"open\n2,b\n3,"c\nd"\n4,e\n')
    assert [(row.where, row.text) for row in rows[1:]] == [("line 3", "b"), ("line 4", "c\nd"), ("line 6", "e")]


FILES_WITHOUT_PROMPTS = {
    **dict.fromkeys(("a.csv", "a.txt", "a.md", "a.json", "a.jsonl"), "\n"),
    "header.csv": "id,text\n",
    "list.json": "[]",
    "a.xlsx": build_workbook(),
    "blank.csv": "text,body\n,a\n ,b\n",
    "blank.jsonl": '{"text": "", "body": "a"}\n{"messages": []}',
    "blank.parquet": build_parquet([{"text": "", "body": "a"}]),
    "blank.xlsx": build_workbook([["text"], ["a"]], [["text", "body"], [None, "b"]]),
}


@pytest.mark.parametrize("name", FILES_WITHOUT_PROMPTS)
def test_file_without_prompts_is_rejected(tmp_path, name):
    with pytest.raises(DataError, match="Every prompt.* empty" if "blank" in name else "no rows"):
        write_and_read_rows(tmp_path, name, FILES_WITHOUT_PROMPTS[name])


def test_directory_with_only_empty_files_is_rejected(tmp_path):
    (tmp_path / "part-0.jsonl").touch()
    with pytest.raises(DataError, match="no rows"):
        list(read_files([tmp_path]))
    (tmp_path / "part-1.jsonl").write_text('"a"')
    assert [row.text for row in read_files([tmp_path])] == ["a"]
