"""Finding a data set's files, and reading each kind."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from scaled_training.experiments import UserError
from scaled_training.experiments.tasks.language.data import files, sources
from scaled_training.experiments.tasks.readers import files as readers

# A reader that infers types would change the last three.
PAIRS = [("Café\u2028naïve?", 'two\n"lines", a comma'), ("007", "None"), ("2020-01-01", "1.50")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [f"u:{question}$\na:«{answer}$»" for question, answer in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def as_csv(header=("question", "answer"), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *PAIRS])
    return file.getvalue()


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def as_arrow(records):
    file, table = io.BytesIO(), pyarrow.Table.from_pylist(records)
    with pyarrow.ipc.new_file(file, table.schema) as writer:
        writer.write(table)
    return file.getvalue()


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / "data" / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


SAVED = {
    "unended.jsonl": LINES.rstrip(),
    "CRLF.JSONL": LINES.replace("\n", "\r\n\r\n"),
    "utf-16.ndjson": LINES.encode("utf-16"),
    "joined.jsonl.txt": "\ufeff" + LINES.replace("\n", "\n\ufeff", 1),
    "chats.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "escaped.json": LINES.replace("é", "e\\u0301").replace("\\n", "\\r\\n") + '{"text": " "}',
    "chats.txt": LINES,
    "chats.jsonl-00000-of-00002": LINES,
    "array.json": json.dumps(RECORDS),
    "indented": json.dumps(RECORDS, indent=2),
    "qa.csv": as_csv(),
    "qa.txt": as_csv(delimiter="\t"),
    "excel.csv": ("sep=;\r\n" + as_csv(("Question", "Answer "), delimiter=";") + ";\r\n").encode("utf-8-sig"),
    "qa.csv.gz": gzip.compress(as_csv(quoting=csv.QUOTE_ALL).encode(), mtime=0),
    "ended.tsv": as_csv(delimiter="\t", lineterminator="\t\n"),
    "noted.csv": as_csv(("question", "answer", "good|bad"), lineterminator=",\n"),
    "qa[1].parquet": as_parquet(RECORDS),
    "qa.feather": as_arrow(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_records_read_the_same_however_they_were_saved(preview, save, name):
    assert preview(save(name, SAVED[name])) == EXPECTED


@pytest.mark.parametrize("name", ["unended.jsonl", "array.json", "indented", "qa.csv"])
def test_a_record_may_span_blocks(save, monkeypatch, name):
    path = save(name, SAVED[name])
    kind = files.kind_of(path, "utf-8")
    whole = list(files.read_records(path, kind, "utf-8", int))
    monkeypatch.setattr(readers, "BLOCK_CHARACTERS", 8 if kind is files.Kind.CSV else 1)
    assert list(files.read_records(path, kind, "utf-8", int)) == whole
    assert [fields for _, fields in whole] == RECORDS


def test_an_accent_after_an_escaped_line_break_is_read(preview, save):
    assert preview(save("data.jsonl", '{"text": "a\\n\u0301"}')) == ["a«\n\u0301$»"]


@pytest.mark.parametrize("prose", ["[Enter {a} ghost]", "Wine, conversation, and song"])
def test_prose_that_looks_a_little_like_records_is_prose(preview, save, prose):
    assert preview(save("play", prose)) == [f"{prose[0]}«{prose[1:]}»"]


def test_a_table_does_not_fill_one_call_with_anothers_arguments(llama, preview, save):
    llama.settings["chat_template"] = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}{% endfor %}"
    )
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"a": 1}, {"b": 2})]
    turns = [[{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}] for call in calls]
    path = save("calls.parquet", as_parquet([{"messages": messages} for messages in turns]))
    assert preview(path) == [f"?«{json.dumps(call)}$»" for call in calls]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.jsonl", f"{LINES}\nTo be, or not to be\n{LINES}", "line 5: This is not JSON"),
        ("data.jsonl", f'{LINES}{{"text": "cut\n{LINES}', "line 4: This is not JSON"),
        ("data.jsonl", f'{LINES}{{"text": "a"\n{LINES}', "line 4: This is not JSON"),
        ("data.jsonl", f'{LINES}"a"\n', "line 4: .*not an object"),
        ("data.jsonl", f'{LINES}{{"text": "a", "text": "b"}}', "line 4: .*appears twice"),
        ("data.jsonl", f'{LINES}{{"text": "\\ud83c"}}', "line 4: .*half of a character"),
        ("data.txt", f"{RECORDS[0]}\n", "line 1: This is not JSON"),
        ("data.txt", f"My chats\n{LINES}", "line 1: This is not JSON"),
        ("data.json", json.dumps([*RECORDS, {"a": 1}], indent=1), "line 14, record 4: There is no 'messages'"),
        ("data.json", json.dumps(RECORDS)[:-1], "line 1, record 4: .*brackets"),
        ("data.csv", as_csv() + "why, oh why,because\n", "line 6: This row has 3 cells"),
        ("data.csv", as_csv() + 'why,"because\n', "line 6: This is not CSV"),
        ("data.csv", as_csv() + "why,\n", "line 6: 'answer' is empty"),
        ("data.csv", as_csv(("q", "a")), "line 2: .*has: q, a.*prompt_field"),
        ("data.parquet", as_parquet([*RECORDS, {"question": "?"}]), "row 4: 'question' is one half"),
        ("data.parquet", as_parquet(RECORDS)[:-9], "as Parquet"),
        ("data.txt", " \r\n", "holds no text"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_what_cannot_be_read_is_refused_by_file_and_line(preview, save, name, content, message):
    with pytest.raises(UserError, match=f"{name},? {message}"):
        preview(save(name, content))


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("header", [("question", "answer"), ("text",)])
def test_stray_quotes_do_not_join_rows(preview, save, delimiter, header):
    rows = [("Who?", '"To be'), ("Two?", "2"), ("Tall?", '5 feet 11"'), ("Four?", "4")]
    lines = [delimiter.join(row[-len(header) :]) for row in [header, *rows]]
    lines[2] += delimiter * (len(header) > 1)
    with pytest.raises(UserError, match='line 2: a " here and one on line 4'):
        preview(save("data.tsv", "\n".join(lines)))
    quoted_names = delimiter.join(f'"{name}"' for name in header)
    assert len(preview(save("data.tsv", "\n".join([quoted_names, *lines[1:]])))) == 2
    lines[1], lines[3] = lines[1].replace('"To be', '"""To be"'), lines[3].replace('5 feet 11"', '"5 feet 11"""')
    examples = preview(save("data.tsv", "\n".join(lines)))
    assert [row[1] in example.replace("«", "") for row, example in zip(rows, examples, strict=True)] == [True] * 4


@pytest.mark.parametrize("between", ["Two?\t2", "Two?\t2\tn\tmore"])
def test_nor_do_they_in_a_tsv_whose_rows_are_ragged(preview, save, between):
    lines = ["question\tanswer\tnote", 'Who?\t"To be\tn', between, 'Tall?\t5 feet 11"\tn']
    with pytest.raises(UserError, match='line 2: a " here and one on line 4'):
        preview(save("data.tsv", "\n".join(lines)))


@pytest.mark.parametrize("number", ["1.10", "1e3", "-0.50", "12345678901234567890.1", "100"])
def test_a_number_is_learned_as_it_was_written(preview, save, number):
    turns = f'[{{"role": "user", "content": "Q"}}, {{"role": "assistant", "content": {number}}}]'
    lines = f'{{"question": "Q", "answer": {number}}} {{"messages": {turns}}} {json.dumps({"messages": turns})}'
    assert preview(save("data.jsonl", lines)) == [f"u:Q$\na:«{number}$»"] * 3


def test_a_record_past_the_limit_is_refused(preview, save, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK_CHARACTERS", 10)
    monkeypatch.setattr(files, "MAX_RECORD_CHARACTERS", 50)
    with pytest.raises(UserError, match="line 1: This record has over 50 characters"):
        preview(save("data.json", json.dumps({"data": 10 * RECORDS})))


def test_a_folder_and_a_pattern_give_their_files_in_order(preview, save):
    save("b/2.csv", as_csv())
    save("README.md", "Prose")
    save(".hidden", "Prose")
    folder = save("1.jsonl", '{"text": "ab"}').parent
    assert preview(folder) == ["a«b$»", *EXPECTED]
    assert preview(folder / "**/*.csv") == EXPECTED
    save("notes.txt", "cd")
    with pytest.raises(UserError, match=r"notes.txt is running text, and .*1.jsonl holds records"):
        preview(folder)
    save("other.txt", "ef")
    assert preview(folder / "*.txt") == ["c«d$ef»"]


def test_files_that_are_named_for_testing_are_not_trained_on(save, capsys):
    train, dev, test = (save(name, LINES) for name in ("train/a.jsonl", "chats_dev.jsonl", "test-00000.jsonl"))
    folder = str(dev.parent)
    assert sources.training_files(folder) == ([train], [dev])
    assert "Using train and validation, and leaving out test" in capsys.readouterr().out
    assert sources.held_out_files(folder, "test", "validation") == [test]
    save("more.jsonl", LINES)
    with pytest.raises(UserError, match=r"more\.jsonl is named for neither"):
        sources.training_files(folder)


def test_a_test_file_beside_unnamed_ones_is_asked_about(save, capsys):
    chats, test = save("chats.jsonl", LINES), save("test.jsonl", LINES)
    folder = str(test.parent)
    with pytest.raises(UserError, match=r"test\.jsonl is named for testing.*validation_dataset"):
        sources.training_files(folder)
    assert sources.training_files(folder, [test]) == ([chats], [test])
    train = chats.rename(chats.with_name("train.jsonl"))
    assert sources.training_files(folder, [chats]) == ([train], [chats])
    assert "Using train, and leaving out test" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["absent.txt", "absent/chats.jsonl", "absent/*"])
def test_a_wrong_path_is_not_taken_for_a_hub_name(name):
    with pytest.raises(UserError, match=r"does not exist.*tiny_shakespeare"):
        sources.training_files(name)


def test_tiny_shakespeare_is_the_file_that_tfds_registers(save, monkeypatch):
    registered = {"tiny_shakespeare": {"input.txt": save("play.txt", "ROMEO:")}}
    monkeypatch.setattr(sources, "download", lambda name, advice: registered[name])
    assert sources.training_files("tiny_shakespeare").train == [registered["tiny_shakespeare"]["input.txt"]]
