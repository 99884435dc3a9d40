"""Data paths that name several files, and the formats of large corpora."""

import gzip
import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
import zstandard

import accel
from accel import ConfigurationError, DataError, DatasetReader
from accel.common.storage import outputs
from accel.data.cached_reader import fit_reader
from accel.data.sources.corpus import Corpus
from accel.data.sources.records import read_records
from tests.data.corpus_support import TOKENISED, Lines, loaded, loader_of, records, texts_in, watched, write
from tests.support import ROWS, assert_same_bits, logged, make_config

NESTED = [{"pair": {"en": f"é {number}", "de": "x"}, "label": number % 2, "other": b"\xff"} for number in range(600)]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data"
    for name in ("b.jsonl", "a[1].jsonl", "c/d.jsonl", ".hidden.jsonl", "c/run/steps.jsonl"):
        write(folder / name, records(Path(name).name[0], 2))
    for name in ("README.md", "_SUCCESS", "c/run/run.json", "c/run/config.json"):
        (folder / name).write_text("not data")
    (folder / "c" / "up").symlink_to(folder)
    return folder


@pytest.mark.parametrize("make_reader", [watched, Lines])
@pytest.mark.parametrize("streaming", [False, True])
def test_files_come_in_the_order_of_their_names(folder, make_reader, streaming):
    def letters(path, **options):
        reader = make_reader(**options)
        fit_reader(reader, path)
        return "".join(text[0] for text in texts_in(loader_of(reader, path, streaming=streaming).steps()))

    assert letters(folder) == "aabbdd"
    (folder / "c" / "up").unlink()
    assert letters(f"{folder}/*") == letters(f"{folder}/**") == letters(f"{folder}/**/*.jsonl") == "aabbdd"
    assert letters([f"{folder}/c/", f"{folder}/a[1].jsonl", f"{folder}/[ab].jsonl"]) == "ddaabb"
    archive = shutil.make_archive(str(folder.parent / "all"), "zip", folder)
    assert letters(f"{archive}!*.jsonl") == "aabb"
    assert letters(folder, max_instances=3) == "aab"


def test_files_beyond_max_instances_are_not_tokenised(tmp_path):
    paths = [write(tmp_path / f"{name}.jsonl", records(f"only here {name}", 9)) for name in "ab"]
    assert loader_of(watched("text", mode="lines", max_instances=5), paths).order.size == 5
    assert len(TOKENISED) == 9


def test_a_users_reader_of_folders_gets_the_folder(folder):
    class Names(DatasetReader):
        def read(self, path):
            return ({"tokens": [ord(file.name[0]) + 2]} for file in sorted(Path(path).glob("[ab]*")))

    assert texts_in(loader_of(Names(), folder).steps()) == ["a", "b"]


def test_a_users_fit_sees_every_file(folder, caplog):
    class Fitted(Lines):
        def fit(self, path):
            self.texts = [*getattr(self, "texts", []), Path(path).read_text()]

        def read(self, path):
            assert self.texts
            return super().read(path)

    reader = Fitted()
    fit_reader(reader, folder)
    assert len(reader.texts) == 3 and "must add to what it has learnt" in caplog.text
    assert loader_of(reader, folder).order.size == 6


def test_labels_come_from_all_files(tmp_path):
    paths = [write(tmp_path / f"{label}.jsonl", [{"text": "x", "label": label}] * 2) for label in "zy"]
    reader = watched()
    fit_reader(reader, [{"path": path, "weight": 1} for path in paths])
    assert reader.labels.names == ["y", "z"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ([], "train_data_path: expected a path"),
        (7, "train_data_path: expected a path"),
        (["a", {"path": "b", "weight": 1}], "train_data_path.0: in a mix, every source has a weight"),
        ([{"path": "a"}], "train_data_path.0.weight: is required"),
        ([{"path": "a", "weight": 0}], "train_data_path.0.weight: should be a number greater than 0"),
        ([{"path": "a", "wieght": 1}], "0.wieght: unknown key. Did you mean 'weight'"),
        ("nothing/*.jsonl", r"train_data_path: nothing/\*.jsonl: no file matches"),
        ([__file__, "nothing"], "train_data_path: nothing: no such file"),
    ],
)
def test_a_bad_data_path_is_named(tmp_path, path, message):
    with pytest.raises(ConfigurationError, match=message):
        accel.train(make_config(tmp_path, processes=1) | {"train_data_path": path}, tmp_path / "run")


def save_arrow(path, new=pyarrow.ipc.new_stream):
    table = pyarrow.Table.from_pylist(NESTED)
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=400)


def save_parquet(path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(NESTED), path, row_group_size=400)


def save_packed(path):
    lines = [json.dumps(row | {"other": None}).encode() + b"\n" for row in NESTED]
    pack = gzip.compress if path.suffix == ".gz" else zstandard.compress
    path.write_bytes(pack(b"".join(lines[:9])) + pack(b"".join(lines[9:])))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", save_parquet),
        ("download", save_parquet),
        ("a.arrow", save_arrow),
        ("a.feather", lambda path: save_arrow(path, pyarrow.ipc.new_file)),
        ("a.jsonl.zst", save_packed),
        ("a.jsonl.gz", save_packed),
    ],
)
def test_each_format_gives_the_same_and_is_refused_if_cut_short(tmp_path, name, save):
    path = tmp_path / name
    save(path)
    rows = loaded(watched(text_field="pair.en"), path)
    assert [(bytes(token - 2 for token in row["tokens"][:-1]).decode(), row["labels"]) for row in rows] == [
        (row["pair"]["en"], row["label"]) for row in NESTED
    ]
    assert len(loaded(watched("text", text_field="pair.en", mode="paragraphs"), path)) == len(NESTED)
    assert next(read_records(str(path), None)).values[0]["pair"] == NESTED[0]["pair"]
    assert next(read_records(str(path), ["label"], optional=["pair.de", "absent"])).values == (0, "x", None)
    with pytest.raises(DataError, match=rf"{name}: .*has no field 'text', only 'pair', 'label', 'other'"):
        loaded(watched(), path)

    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DataError, match=rf"{name}: .*can't be read"):
        loaded(watched(text_field="pair.en"), path)


def test_a_bad_row_of_parquet_is_named(tmp_path):
    table = pyarrow.table({"text": ["a", "b", None], "label": [0, 1, 0]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a.parquet: row 3: 'text' is empty"):
        loaded(watched(), tmp_path / "a.parquet")


def test_whole_rows_of_a_table(tmp_path):
    (tmp_path / "a.csv").write_text('My export, as of today and more\nprompt;completion;\n"a;b";c;\n')
    assert [record.values for record in read_records(str(tmp_path / "a.csv"), None)] == [
        ({"prompt": "a;b", "completion": "c"},)
    ]


@pytest.mark.slow
def test_what_datasets_saves_is_read(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_list(records("d", 9))
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "all", num_shards={"train": 3})
    datasets.load_from_disk(tmp_path / "all" / "train").map(lambda row: row)
    assert texts_in(loader_of(watched(), tmp_path / "all" / "train").steps()) == list(dataset["text"])
    with pytest.raises(DataError, match=r"holds the splits of a dataset. Name one of them: .*train"):
        loader_of(watched(), tmp_path / "all")


def test_an_output_is_none_of_the_files_of_a_data_path(folder):
    for path in (folder, f"{folder}/c/*.jsonl", [{"path": [f"{folder}/c"], "weight": 1}]):
        with pytest.raises(ConfigurationError, match="one of the sources"):
            outputs.claim(folder / "c" / "d.jsonl", outputs.METRICS, Corpus.inputs_of(path))


def mixed_config(folder, **options):
    config = make_config(folder, loader={"shuffle": True}, **options)
    for name, rows in {"web/1": ROWS[:9], "web/2": ROWS[9:15], "code-1": ROWS[15:]}.items():
        write(folder / f"{name}.jsonl", rows)
    mix = [{"path": f"{folder}/web", "weight": 0.7}, {"path": f"{folder}/code-*.jsonl", "weight": 0.3}]
    return config | {"train_data_path": mix, "validation_data_path": [f"{folder}/web", f"{folder}/train.jsonl"]}


def test_a_run_on_a_mix_resumes_unless_its_files_have_changed(tmp_path):
    accel.train(mixed_config(tmp_path), tmp_path / "whole")
    accel.train(mixed_config(tmp_path, num_epochs=1), tmp_path / "run")
    config = mixed_config(tmp_path)
    for name, rows in {"web/2": ROWS[9:15][::-1], "code-1": ROWS[15:][::-1], "code-2": ROWS[:1]}.items():
        write(tmp_path / f"{name}.jsonl", rows)
        with pytest.raises(ConfigurationError, match=r"web, .*code-\*.jsonl: (its content has changed|has 24 ex)"):
            accel.train(config, tmp_path / "run", recover=True)
        (tmp_path / f"{name}.jsonl").unlink()
        mixed_config(tmp_path)
    accel.train(config, tmp_path / "run", recover=True)
    assert_same_bits(tmp_path / "run", tmp_path / "whole")

    config["train_data_path"][1]["path"] = f"{tmp_path}/run/st*.jsonl"
    with pytest.raises(ConfigurationError, match=r"train_data_path.1.path: .* is in the folder that --force deletes"):
        accel.train(config, tmp_path / "run", force=True)


@pytest.mark.slow
def test_a_mix_of_labelled_files_trains_the_same_on_two_processes(tmp_path):
    write(tmp_path / "a" / "1.jsonl", records("a", 11))
    write(tmp_path / "b.jsonl", records("bb", 6))
    gentle = {"type": "sgd", "lr": 0.01}
    losses = []
    for processes in (2, 1):
        config = make_config(tmp_path, processes=processes, loader={"shuffle": True}, optimizer=gentle) | {
            "dataset_reader": "labelled_text",
            "model": {"type": "text_classifier", "dropout": 0},
            "train_data_path": [{"path": f"{tmp_path}/{name}", "weight": 1} for name in ("a", "b.*")],
            "validation_data_path": f"{tmp_path}/a",
        }
        accel.train(config, tmp_path / f"run-{processes}")
        losses.append(logged(tmp_path / f"run-{processes}", "loss"))
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
