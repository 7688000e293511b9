"""Files as people really save them give the clean file's result, or a message that names the cause."""

import gzip
import json
import random
import re

import pyarrow
import pyarrow.parquet
import pytest

from kithara_lite.data.datasets import SFTDataset
from kithara_lite.data.readers import json_reader
from kithara_lite.errors import UserError
from tests.support.data import chat, make_tokenizer, summary, texts, write_jsonl
from tests.support.memory_bucket import bucket_in_memory

ROWS = [
    {"prompt": "Café, or “tea”?", "completion": "007"},
    {"prompt": 'Two\nlines; one "quote"', "completion": "1.50"},
    {"prompt": " NA ", "completion": "2020-01-01"},
]
CLEAN = [f"<s>{row['prompt']}{row['completion']}</s>" for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(delimiter=",", header=("prompt", "completion"), end="\n"):
    rows = [['"' + cell.replace('"', '""') + '"' for cell in row.values()] for row in ROWS]
    return "".join(delimiter.join(row) + end for row in [header, *rows])


def load(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return SFTDataset(str(folder / name), make_tokenizer(), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", table()), ("a.jsonl", JSONL), ("a.json", ARRAY)], ids="123"
)
def test_encodings_and_line_endings(tmp_path, encoding, newline, name, text):
    data = load(tmp_path, name, text.replace("\n", newline).encode(encoding))
    assert texts(data) == CLEAN
    assert ("Windows-1252" in summary(data)) == (encoding == "cp1252")


MESSY = {
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "spaces after commas.csv": table(", "),
    "excel hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Exported, 3 May\n\n" + table(),
    "padded title.csv": "Text,\n,\n" + table(),
    "header case.csv": table(header=(" Prompt", "COMPLETION ")),
    "blank rows.csv": table(end="\n\n,\n"),
    "trailing commas.csv": table(end=",,\n"),
    "repeated header.csv": table() + "prompt,completion\n",
    "UPPER.CSV.GZ": gzip.compress(table().encode()),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n  \n").rstrip(),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
}


@pytest.mark.parametrize("name", MESSY)
def test_messy_copies_give_the_clean_result(tmp_path, name):
    assert texts(load(tmp_path, name, MESSY[name])) == CLEAN


GOOD = '{"prompt": "Q", "completion": "A"}\n'
BROKEN = {
    "cut.jsonl": (GOOD + '{"prompt": "Q\n' + GOOD, "line 2: it isn't valid JSON"),
    "first.jsonl": ('{"prompt": "Q",\n' + GOOD + GOOD, "line 1: it isn't valid JSON"),
    "twice.jsonl": (GOOD + '{"prompt": "Q", "prompt": "R"}\n' + GOOD, "line 2: the key 'prompt'"),
    "missing.jsonl": (GOOD + '\n{"prompt": "Q"}\n' + GOOD, r"line 3: its columns \(prompt\)"),
    "nested.jsonl": (GOOD + '{"a":' * 70 + "1" + "}" * 70 + "\n" + GOOD, "line 2: it is nested more than 64"),
    "abyss.jsonl": (GOOD + "[" * 200_000 + "\n" + GOOD, "line 2: it is nested more than 64"),
    "digits.jsonl": (GOOD + "9" * 9000 + "\n" + GOOD, "line 2: it holds a number"),
    "missing.json": (f'[{GOOD},\n{{"prompt": "Q"}},{GOOD}]', "line 3: its columns"),
    "mixed.csv": ("prompt,completion\né,A\n".encode() + b"\xe9,A\nQ,A\n", "line 3: its text isn't valid"),
    "wide.csv": ('prompt,completion\n"Q\nR",A\nYes, no,A\nQ,A\n', "line 4: it has 3 cells"),
    "narrow.csv": ("prompt,completion\nQ,A\nQ\nQ,A\n", "line 3: it has 1 cells"),
    "quote.csv": ('prompt,completion\nQ,A\n"Hi" he said,A\nQ,A\n', "line 3: a quote is out of place"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_record_is_named_and_skipping_is_opt_in(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"(?s){name}, {message}.*skip_broken"):
        load(tmp_path, name, content)
    data = load(tmp_path, name, content, skip_broken=True)
    assert len(data) == 2
    assert "Broken rows skipped: 1" in summary(data)


UNREADABLE = {
    "empty.csv": ("", "It has no rows"),
    "header only.csv": ("prompt,completion\n", "It has no rows"),
    "no header.csv": ("Hello,World\nHi,There\n", r"columns \(Hello, World\)"),
    "same name.csv": ("prompt,Prompt,completion\nQ,R,A\n", "two columns are named prompt"),
    "unclosed.csv": ('prompt,completion\nQ,"A\nR,B\n', "line 2: a quote is out of place, up to line 3"),
    "binary.csv": (bytes(range(256)), "isn't text"),
    "workbook.csv": (b"PK\x03\x04rest", "workbook"),
    "sheet.xlsx": (b"PK\x03\x04rest", "Can't tell the format"),
    "cut.json": (ARRAY[:-2], "ends before the array's closing"),
    "bad.json": (ARRAY.replace('"1.50"', "one"), "line 8: it isn't valid JSON"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "Can't read"),
    "bad.parquet": (b"not parquet", "whole Parquet file"),
    "mixed.txt": ("é\nb\n".encode() + b"\xe9", "line 3: it isn't UTF-8"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_files_are_refused_with_the_cause(tmp_path, name):
    content, message = UNREADABLE[name]
    with pytest.raises(UserError, match=message):
        load(tmp_path, name, content)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Příliš žluťoučký kůň běžel přes řeku a čekal."),
        ("cp1251", "Вокзал находится рядом с рынком"),
        ("cp1253", "Ο σταθμός είναι δίπλα στην αγορά"),
        ("shift_jis", "駅は市場の隣にあります。"),
        ("gbk", "车站在市场的旁边。"),
    ],
)
@pytest.mark.parametrize("rows_before", [0, 30])
def test_a_legacy_encoding_is_guessed_and_named(tmp_path, monkeypatch, encoding, text, rows_before):
    monkeypatch.setattr("kithara_lite.data.readers.files._BLOCK", 100)
    data = load(tmp_path, "a.csv", ("text\n" + "plain words\n" * rows_before + text).encode(encoding))
    assert texts(data)[-1] == f"<s>{text}</s>"
    assert "which is a guess" in summary(data)


@pytest.mark.parametrize(
    "text",
    ["<meta charset=koi8-r>", "1 +AGEAYgBj- 2 +ZeVnLIqe-", "~{<:Ky2;S{#,NpJ)l6HK!#~}", "\x1b$B$3$s\x1b(B"],
)
def test_utf8_is_never_taken_for_another_encoding(tmp_path, monkeypatch, text):
    monkeypatch.setattr("kithara_lite.data.readers.files._BLOCK", 10)
    data = load(tmp_path, "a.txt", whole := text + "\n" * 2000 + "é", max_seq_len=4096)
    assert "".join(texts(data)).replace("<s>", "") == whole + "</s>"
    assert "guess" not in summary(data)


@pytest.mark.parametrize("block", range(20, 26))
def test_utf8_on_one_long_line_is_no_guess(tmp_path, monkeypatch, block):
    monkeypatch.setattr("kithara_lite.data.readers.files._BLOCK", block)
    data = load(tmp_path, "a.json", json.dumps(["駅" * 99], ensure_ascii=False), cache_dir=tmp_path)
    assert texts(data) == [f"<s>{'駅' * 99}</s>"] and "guess" not in summary(data)


def test_a_stray_quote_between_tabs_is_text(tmp_path):
    rows = [("a", "1"), ('"Half a line', "2"), ("c", "3"), ('a pipe of 2"', "4"), ('"Hi" he said', "5")]
    data = load(tmp_path, "a.tsv", "prompt\tcompletion\n" + "".join(f"{q}\t{a}\n" for q, a in rows))
    assert texts(data) == [f"<s>{q}{a}</s>" for q, a in rows]
    assert "Stray quotes, read as text" in summary(data)
    code = load(tmp_path, "b.tsv", 'prompt\tcompletion\nQ\t"if a:\n\tb"\n')
    assert texts(code) == ["<s>Qif a:\n\tb</s>"]


def test_two_stray_quotes_between_commas_are_reported(tmp_path):
    data = load(tmp_path, "a.csv", 'prompt,completion\n"Half,1\nb,2\na pipe of 2",3\n')
    assert re.search(r"Check for a stray quote: 1 \(.*line 2\)", summary(data))
    assert "stray" not in summary(load(tmp_path, "b.csv", 'prompt,completion\n"Well, no\nthanks",A\n'))


@pytest.mark.parametrize("seed", range(20))
def test_every_line_after_a_stray_quote_is_read_or_counted(tmp_path, seed):
    chance = random.Random(seed)
    lines = [chance.choice([f"q{n},a", f"q{n},a", f'"q{n}, too",a', f"q{n}"]) for n in range(12)]
    lines[chance.randrange(12)] = '"open,a'
    content = "prompt,completion\nq,a\n" + "\n".join(lines)
    data = load(tmp_path, "a.csv", content, skip_broken=True)
    assert len(data) + data.store.notes.counts["Broken rows skipped"] == 13


def test_an_unclosed_quote_costs_only_its_own_row(tmp_path):
    data = load(tmp_path, "a.csv", 'prompt,completion\n"open,a\n' + "q,a\n" * 40, skip_broken=True)
    assert len(data) == 40


def test_json_cells_of_parquet_are_read_as_the_same_rows_in_json(tmp_path):
    call = {"function": {"name": "f", "arguments": {"day": None, "n": 2}}}
    messages = [*chat("Q")["messages"], {"role": "assistant", "tool_calls": [call]}]
    tool = {"name": "f", "parameters": {"n": {"type": "number"}}}

    def json_cells(values):
        return pyarrow.array(map(json.dumps, values), pyarrow.string()).cast(pyarrow.json_())

    tools = pyarrow.StructArray.from_arrays([["f"], json_cells([tool["parameters"]])], list(tool))
    columns = {"messages": json_cells(messages), "tools": tools}
    lists = {name: pyarrow.ListArray.from_arrays([0, len(cells)], cells) for name, cells in columns.items()}
    pyarrow.parquet.write_table(pyarrow.table(lists), tmp_path / "a.parquet")
    sources = (tmp_path / "a.parquet", [{"messages": messages, "tools": [tool]}])
    read, expected = (texts(SFTDataset(one, make_tokenizer(), chat_template="plain")) for one in sources)
    assert read == expected and '"day": null' in read[0]


def test_an_encoding_can_be_named(tmp_path):
    content = "prompt,completion\nДа,Нет\n".encode("cp1251")
    assert texts(load(tmp_path, "a.csv", content, encoding="cp1251")) == ["<s>ДаНет</s>"]
    with pytest.raises(UserError, match="klingon is unknown"):
        load(tmp_path, "a.csv", content, encoding="klingon")


@pytest.mark.parametrize("form", ['{"text": "X"}\n', '[{"text": "X"}]', "text\nX\n"])
def test_a_record_past_the_size_limit_is_refused(tmp_path, monkeypatch, form):
    monkeypatch.setattr(json_reader, "MAX_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(json_reader, "_READ_SIZE", 100)
    with pytest.raises(UserError, match="over the limit of 1,000 characters"):
        load(tmp_path, "a.csv" if form[0] == "t" else "a.json", form.replace("X", "x" * 5000))


@pytest.mark.parametrize("size", [1, 7, 50])
def test_an_array_reads_the_same_wherever_its_blocks_end(tmp_path, monkeypatch, size):
    monkeypatch.setattr(json_reader, "_READ_SIZE", size)
    assert texts(load(tmp_path, "a.json", json.dumps(ROWS, indent=1), cache_dir=tmp_path)) == CLEAN


def test_parquet_adds_no_null_arguments_to_tool_calls(tmp_path):
    rows = [chat("Q", "A"), chat("R", "B")]
    for row, argument in zip(rows, ("city", "day"), strict=True):
        row["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": {argument: "x"}}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    read = [SFTDataset(s, make_tokenizer(), chat_template="plain") for s in (tmp_path / "a.parquet", rows)]
    assert texts(read[0]) == texts(read[1])


def test_globs_and_lists_keep_their_order(tmp_path):
    for name, row in zip(["b1", "b2", "a"], ROWS, strict=True):
        write_jsonl(tmp_path / f"{name}.jsonl", [row])
    assert texts(SFTDataset([f"{tmp_path}/b*", tmp_path / "a.jsonl"], make_tokenizer())) == CLEAN


def test_a_missing_file_is_offered_its_neighbour(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    with pytest.raises(UserError, match=r"Did you mean rows\.jsonl"):
        SFTDataset(tmp_path / "row.jsonl", make_tokenizer())
    with pytest.raises(UserError, match=r"Did you mean notes\.txt"):
        SFTDataset("bundled:note.txt", make_tokenizer())


def test_files_in_a_bucket(monkeypatch):
    bucket = bucket_in_memory(monkeypatch)
    bucket.pipe("gs://bucket/part-1.csv.gz", gzip.compress(table(";").encode()))
    assert texts(SFTDataset("gs://bucket/part-*", make_tokenizer())) == CLEAN
    bucket.pipe("gs://bucket/set [old]/a.jsonl", JSONL.encode())
    assert texts(SFTDataset("gs://bucket/set [old]/*.jsonl", make_tokenizer())) == CLEAN
    with pytest.raises(UserError, match="No file matches gs://bucket/other"):
        SFTDataset("gs://bucket/other.csv", make_tokenizer())


@pytest.mark.parametrize("refused", ["glob", "open"])
def test_a_bucket_that_refuses_access_says_how_to_sign_in(monkeypatch, refused):
    def refuse(*arguments):
        raise RuntimeError("Anonymous caller, 401")

    bucket = bucket_in_memory(monkeypatch)
    bucket.pipe("gs://bucket/rows.jsonl", JSONL.encode())
    monkeypatch.setattr(bucket, refused, refuse)
    with pytest.raises(UserError, match=r"(?s)bucket/rows\.jsonl: .*401.*gcloud auth"):
        SFTDataset("gs://bucket/rows.jsonl", make_tokenizer())
