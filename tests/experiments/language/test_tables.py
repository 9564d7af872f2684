"""Parquet files, folders that `datasets` saved, and the Hub's data sets read as the same records in JSON lines do."""

import bz2
import decimal
import json
import os
import zipfile

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from scaled_training.experiments import UserError, load_config
from scaled_training.experiments.tasks.language.data import sources
from scaled_training.experiments.tasks.language.huggingface.tables import read_table
from scaled_training.experiments.tasks.language.task import LanguageTask

TEMPLATE = (
    "{% for m in messages %}{{ m.name }}{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }};"
    "{% endfor %}"
)
TEXT = 'two\n"lines"'


def chat(**reply):
    return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", **reply}]}


CALL = {"function": {"name": "f", "arguments": {"a": None}}}
MIXED = {
    "parts": ([chat(content=TEXT), chat(content=[{"type": "text", "text": "A"}])], [TEXT, "A"]),
    "number": ([{"question": "Q", "answer": answer} for answer in (TEXT, 4, "007")], [TEXT, "4", "007"]),
    "keys": (
        [chat(content=TEXT), chat(content="A", name="N"), chat(content="", tool_calls=[CALL])],
        [TEXT, "NA", json.dumps(CALL["function"])],
    ),
}


def replies(examples):
    return [example.removeprefix("Q;«").removesuffix(";$»") for example in examples]


@pytest.fixture(autouse=True)
def offline(llama, tmp_path, monkeypatch):
    llama.settings["chat_template"] = TEMPLATE
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path / "cache/extracted")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache/downloads")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local repository, which `datasets` itself resolves, stands in for the Hub's someone/qa."""
    repository, load_builder = tmp_path / "repository", datasets.load_dataset_builder
    repository.mkdir()

    def stand_in(name, subset):
        if name != "someone/qa" or (repository / "unreachable").exists():
            raise ConnectionError("No such data set.")
        return load_builder(str(repository), subset)

    monkeypatch.setattr(datasets, "load_dataset_builder", stand_in)
    return repository


@pytest.mark.parametrize("case", MIXED)
def test_columns_whose_types_or_keys_vary(preview, hub, tmp_path, case):
    records, expected = MIXED[case]
    table = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    assert "Json" in str(table.features)
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(hub / "train.parquet")
    for data in (records, tmp_path / "saved", hub / "train.parquet", "someone/qa"):
        assert replies(preview(data)) == expected


@pytest.mark.parametrize(
    ("answer", "kind", "text"), [(1.1, pyarrow.float32(), "1.1"), (decimal.Decimal("1.10"), None, "1.10")]
)
def test_a_number_in_a_typed_column(preview, tmp_path, answer, kind, text):
    table = pyarrow.table({"question": ["Q"], "answer": pyarrow.array([answer], kind)})
    pyarrow.parquet.write_table(table, tmp_path / "data.parquet")
    assert replies(preview(tmp_path / "data.parquet")) == [text]


def test_a_saved_folder_gives_what_load_from_disk_does(preview, tmp_path, capsys):
    def numbers(count):
        return datasets.Dataset.from_list([{"question": "Q", "answer": str(n)} for n in range(count)])

    folder = tmp_path / "data/saved"
    datasets.DatasetDict(train=numbers(10), unsupervised=numbers(2)).save_to_disk(folder, num_shards={"train": 2})
    datasets.load_from_disk(folder)["train"].map(lambda row: {"answer": "other"}).shuffle(0)
    (folder / "train/data-00002-of-00003.arrow").write_bytes((folder / "train/data-00000-of-00002.arrow").read_bytes())
    assert len(list(folder.glob("train/cache-*.arrow"))) == 2
    for dataset in (folder, folder / "train", folder / "train/*.arrow", tmp_path / "data/*/train/*"):
        assert replies(preview(dataset)) == list(map(str, range(10)))
    assert "leaving out unsupervised" in capsys.readouterr().out


ANSWERS = ["007", "1.10", "None", "2020-01-01"]
CSV = "question,answer\n" + "".join(f"Q,{answer}\n" for answer in ANSWERS)
LINES = "".join(f'{{"question": "Q", "answer": {x if x == "1.10" else json.dumps(x)}}}\n' for x in ANSWERS)


@pytest.mark.parametrize(
    "name", ["train.csv", "train.tsv", "train.jsonl", "data/train-0.json", "train.jsonl.bz2", "train.zip"]
)
def test_the_hubs_files_are_read_as_written_and_then_offline(preview, hub, name):
    content = (CSV.replace(",", "\t" if "tsv" in name else ",") if name.endswith("sv") else LINES).encode()
    (hub / name).parent.mkdir(exist_ok=True)
    (hub / name).write_bytes(bz2.compress(content) if name.endswith(".bz2") else content)
    if name.endswith(".zip"):
        with zipfile.ZipFile(hub / name, "w") as archive:
            archive.writestr("train.jsonl", content)
    assert replies(preview("someone/qa")) == ANSWERS
    (hub / "unreachable").touch()
    assert replies(preview("someone/qa")) == ANSWERS


def test_a_hub_name_gives_its_subsets_and_splits(llama, preview, hub):
    (hub / "train.csv").write_text(CSV)
    (hub / "test.csv").write_text(CSV[: CSV.index("Q,1.10")])
    card = "---\nconfigs:\n- config_name: main\n  data_dir: .\n- config_name: odd\n  data_dir: .\n  skiprows: 1\n---"
    corpus = LanguageTask(load_config("finetune_llama", pretrained=llama.write(), dataset="someone/qa")).corpus
    assert (len(corpus.train.examples), len(corpus.validation.examples)) == (4, 1)
    (hub / "README.md").write_text(card)
    assert replies(preview("someone/qa:main:test")) == ANSWERS[:1]
    for name, message in {
        "someone/qa:main:tset": r"no split 'tset'\. Did you mean test",
        "someone/qa:odd:test": "with skiprows=1",
        "someone/other": r"(?s)didn't supply.*No such data set",
    }.items():
        with pytest.raises(UserError, match=message):
            sources.training_files(name)


def test_memory_does_not_grow_with_a_parquet_file(tmp_path):
    peaks = []
    for count in (4_000, 20_000):  # One row group, of a kilobyte a row that can't be compressed.
        texts = np.frombuffer(os.urandom(500 * count).hex().encode(), "S1000").astype(str)
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "data.parquet")
        before = pyarrow.total_allocated_bytes()
        held = [pyarrow.total_allocated_bytes() - before for _ in read_table(tmp_path / "data.parquet", int)]
        assert len(held) == count
        peaks.append(max(held))
    assert peaks[1] < 1.2 * peaks[0]
