"""Nothing in a file of records is dropped, cut off or taken for something else in silence."""

import csv
import gzip
import itertools
import json
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from accel import ConfigurationError, DataError, DatasetReader
from accel.data.sources import records
from accel.data.sources.records import read_records
from tests.data.corpus_support import sentences
from tests.data.test_readers import decode


def values(path, *fields):
    return [record.values for record in read_records(str(path), fields)]


def write_table(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("x,1\ny,0\ntext,label\na,1\n", "2 lines above the header"),
        ("text,label\n#1 of the year\na,1\n", "(line 2: '#1 of the year')"),
        ("text,label\na,1\ntext,label\n", "1 line with the header again"),
        ("text,label\n---,\na,1\n", "1 line with only a rule"),
        ("text,label,id\na,1\n", "1 line with more or fewer fields"),
        ("text,label,id,\na,1,7,8\n", "1 line with more or fewer fields"),
        ('# {"text": "b", "label": "0"}\n{"text": "a", "label": "1"}\n', "1 line of comment (line 1"),
        ('[\n{"text": "a",\n// or 0\n"label": "1"}]\n', "1 line of comment (line 3"),
        ("sep=,\n,\ntext,label\n\n,\na,1\n", None),
    ],
    ids=range(9),
)
def test_a_line_that_is_no_plain_row_gets_one_warning(tmp_path, caplog, text, warning):
    (path := tmp_path / "data").write_text(text)
    assert values(path, "text", "label") == values(path, "text", "label") == [("a", "1")]
    assert len(caplog.messages) == bool(warning)
    assert not warning or (warning in caplog.text and str(path) in caplog.text)


def test_text_that_looks_like_a_comment_is_kept(tmp_path):
    (path := tmp_path / "a.json").write_text('[{"text": "a \\"\n# b\nc"}]')
    assert values(path, "text") == [('a "\n# b\nc',)]
    (path := tmp_path / "a.tsv").write_text("text\n#1, by far\n---\n")
    assert values(path, "text") == [("#1, by far",), ("---",)]


def test_an_array_past_the_limit_is_refused_without_being_held(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_JSON_ARRAY_CHARACTERS", 20_000_000)
    (path := tmp_path / "a.json").write_text("[\n" + '{\n"text": "a"\n},\n' * 1_300_000 + "]")
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="limited to 20,000,000"):
            values(path, "text")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2


def test_dotted_names_go_into_objects_lists_and_cells(tmp_path):
    row = {
        "pair": {"en": "it's", "de.CH": "es"},
        "answers": [{"text": "x"}, {"text": "y"}],
        "a.b": "flat",
        "a": {"b": 0},
    }
    fields = ["pair.en", "Pair.de.CH", "answers.1.text", "a.b"]
    wanted = [("it's", "es", "y", "flat")]
    assert values(write_json_lines(tmp_path / "a.jsonl", [row]), *fields) == wanted
    for spell in (json.dumps, repr):
        cells = [value if isinstance(value, str) else spell(value) for value in row.values()]
        assert values(write_table(tmp_path / "a.csv", [list(row), cells]), *fields) == wanted
    with pytest.raises(DataError, match=r"line 1: 'pair': has no field 'fr', only 'en', 'de\.CH'"):
        values(tmp_path / "a.jsonl", "pair.fr")
    with pytest.raises(DataError, match="which has no field 'x'"):
        values(tmp_path / "a.jsonl", "pair.en.x")


def test_what_is_cut_off_is_counted(tmp_path, caplog):
    # With its end, a text of seven bytes just fits.
    rows = [["a" * length, "x"] for length in (3, 7, 8, 20)]
    path = str(write_table(tmp_path / "a.csv", [["text", "label"], *rows]))
    reader = DatasetReader.from_config({"type": "labelled_text", "sequence_length": 8})
    assert reader.load(path).lengths.tolist() == [4, 8, 8, 8]
    assert reader.cut_off[path].limits["sequence_length"].tokens_cut == 14
    assert "14 tokens cut off, from 2 of 4 examples, starting at line 4" in caplog.text
    assert "`sequence_length` by 13" in caplog.text

    reader.max_instances = 3
    reader.load(path)
    assert "1 token cut off, from 1 of the first 3 examples" in caplog.text


def scores_file(tmp_path, scores):
    return str(write_table(tmp_path / "a.csv", [["text", "label"], *(["a", score] for score in scores)]))


def test_a_regression_gets_numbers_and_so_does_its_validation_reader(tmp_path):
    path = scores_file(tmp_path, ["3.417", "2", "0,5", "\u22121e-2"])
    reader = DatasetReader.from_config("labelled_text")
    reader.set_task("regression")
    reader.fit(path)
    other = DatasetReader.from_config("labelled_text")
    other.load_state_dict(reader.state_dict())
    for each in (reader, other):
        labels = each.collate(list(each.read(path)))["labels"]
        assert torch.equal(labels, torch.tensor([3.417, 2.0, 0.5, -0.01]))


@pytest.mark.parametrize("score", ["good", "nan", "inf", "1e39", "1,250", "1_0", ""])
def test_a_regression_refuses_what_is_no_clear_number(tmp_path, score):
    reader = DatasetReader.from_config({"type": "labelled_text", "real_labels": True})
    with pytest.raises(DataError, match=r"line 3: .*label"):
        reader.load(scores_file(tmp_path, ["1.5", score]))


def test_scores_are_classes_only_if_listed_or_few(tmp_path, caplog):
    for scores in ([0.2, 3.4, 1.1], [number / 8 for number in range(30)] * 9 + ["high"]):
        with pytest.raises(DataError, match="regression"):
            DatasetReader.from_config("labelled_text").fit(scores_file(tmp_path, scores))

    path = scores_file(tmp_path, [0.5, 1, 1.5] * 4)
    listed = DatasetReader.from_config({"type": "labelled_text", "labels": ["0.5", "1", "1.5"]})
    assert [row["labels"] for row in listed.read(path)] == [0, 1, 2] * 4
    assert not caplog.messages
    DatasetReader.from_config("labelled_text").fit(path)
    assert "read as 3 classes" in caplog.text
    with pytest.raises(ConfigurationError, match="a regression has none"):
        listed.set_task("regression")


def corpus(path, **options):
    dataset = DatasetReader.from_config({"type": "text", "sequence_length": 8, **options}).load(str(path))
    return "".join(decode(dataset[index]["labels"]) for index in range(len(dataset.lengths)))


def test_a_corpus_of_records_gives_their_texts(tmp_path, caplog):
    texts = ['One, "two".', "", "three\n\nfour"]
    rows = [{"id": 7, "text": text, "meta": {"title": "t"}} for text in texts]
    paths = [write_json_lines(tmp_path / name, rows) for name in ("a.jsonl", "download")]
    paths += [write_table(tmp_path / name, [["id", "text"], *enumerate(texts)]) for name in ("a.csv", "a.tsv")]
    for path in paths:
        assert corpus(path) == 'One, "two".|three\n\nfour|'
        assert corpus(path, mode="lines") == 'One, "two".|three|four|'
        assert f"{path}: left out 1 line with an empty text" in caplog.text
    assert corpus(paths[0], text_field="meta.title") == "t|t|t|"
    assert corpus(paths[0], format="plain") == paths[0].read_text().strip() + "|"


def test_a_corpus_without_the_field_is_not_read_as_prose(tmp_path):
    with pytest.raises(DataError, match=r"no field 'text', only 'body'.*format: 'plain'"):
        corpus(write_json_lines(tmp_path / "a.jsonl", [{"body": "a"}]))
    path = write_json_lines(tmp_path / "a.txt", [{"body": "a"}])
    with pytest.raises(DataError, match="no field 'text', only 'body'"):
        corpus(path)
    assert corpus(path, format="plain") == '{"body": "a"}|'
    assert corpus(path, text_field="body") == "a|"


@pytest.mark.parametrize("text", ['{"text": "a"}\n', '[{"text": "a"}]', '[\n {\n  "text": "a"\n }\n]'])
def test_json_is_no_prose_whatever_its_name(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(text)
    assert corpus(path) == "a|"


@pytest.mark.parametrize("tags", [("B-PER", "O"), ("PROPN", "VERB")])
def test_tagged_words_are_no_prose_whatever_their_name(tmp_path, tags):
    (path := tmp_path / "a.txt").write_text("Ann {}\nsang {}\n".format(*tags))
    with pytest.raises(DataError, match=r"as CoNLL files do.*format: 'plain'"):
        corpus(path)
    assert sentences(path) == [(["Ann", "sang"], list(tags))]
    path.write_text("Ann sang\nO dear\n")
    assert corpus(path) == "Ann sang\nO dear|"


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@given(st.lists(st.text('a\t\n," ', min_size=1, max_size=9), min_size=1, max_size=3))
def test_a_quoted_cell_is_read_as_it_was_written(tmp_path_factory, name, texts):
    rows = [["x", f"{text}\n\ty"] for text in texts]
    path = write_table(tmp_path_factory.getbasetemp() / name, [["label", "text"], *rows])
    assert values(path, "label", "text") == list(map(tuple, rows))


def test_indentation_is_text_and_alignment_is_not(tmp_path):
    assert values(write_table(tmp_path / "a.csv", [["id", "text"], [1, "    return x"]]), "text") == [("    return x",)]
    (path := tmp_path / "b.csv").write_text("id ,     text\n1  ,        x  \n")
    assert values(path, "id", "text") == [("1", "x")]


def test_a_row_of_tsv_does_not_depend_on_the_others(tmp_path):
    rows = {'"so"\ta\n': "so", '"never\tb\n': '"never', '"Hi" I said\tc\n': '"Hi" I said', '"x\ty"\td\n': "x\ty"}
    for order in itertools.permutations(rows):
        (path := tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(order))
        assert values(path, "text") == [(rows[line],) for line in order]
    path.write_text('label\ttext\na\t"one\nb\ttwo"\n')
    with pytest.raises(DataError, match="line 2: a quote opens here and closes 1 line below"):
        values(path, "text")


@pytest.mark.parametrize("name", ["checked by whom (if anyone)?", "checked\nby"])
def test_a_header_may_have_long_names(tmp_path, name):
    path = write_table(tmp_path / "a.csv", [[name, "prompt", "completion"], ["Ann", "Thanks", "No problem"]])
    (record,) = read_records(str(path), None, likely={"prompt", "completion"})
    assert record.values == ({name: "Ann", "prompt": "Thanks", "completion": "No problem"},)


@pytest.mark.parametrize(
    "text", ["text\na\n\nb\n", "id,text\n1,a\n,\n2,b\n", "text,id\na,1\n#1\nb,2\n", 'text\na\n""\nb\n']
)
def test_a_row_that_would_get_no_prediction_is_refused(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    reader = DatasetReader.from_config("labelled_text")
    with pytest.raises(DataError, match="line 3: "):
        list(reader.queries(str(path)))
    path.write_text("text\na\nb\n\n\n")
    assert len(list(reader.queries(str(path)))) == 2


def test_empty_shards_leave_the_others_to_be_read(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pytest.importorskip("pyarrow").table({}), tmp_path / "0.parquet")
    for name, content in {"1.json": b"", "2.json": b"[]", "3.csv": b"\n", "4.jsonl.gz": gzip.compress(b"")}.items():
        (tmp_path / name).write_bytes(content)
    write_json_lines(tmp_path / "5.jsonl", [{"text": "a"}])
    assert corpus(tmp_path) == "a|"


def test_parquet_gives_objects_back_as_they_were(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"calls": [{"city": "Oslo"}, {"hour": 6}]}, {"calls": [{"hour": 7}]}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "structs.parquet")
    source = write_json_lines(tmp_path / "a.jsonl", rows)
    datasets.Dataset.from_json(str(source), cache_dir=str(tmp_path)).to_parquet(tmp_path / "json.parquet")
    for name in ("structs.parquet", "json.parquet"):
        assert [record.values[0] for record in read_records(str(tmp_path / name), None)] == rows


@pytest.mark.parametrize(
    ("mode", "rows"),
    [("packed", ["^ab|", "|^cd", "defg", "g|"]), ("paragraphs", ["^ab|", "^cde", "efg|"])],
)
def test_each_paragraph_opens_with_the_start_of_text(tmp_path, mode, rows):
    (tmp_path / "a.txt").write_text("ab\n\ncdefg\n")
    reader = DatasetReader.from_config({"type": "text", "sequence_length": 3, "mode": mode})
    reader.tokenizer.start_of_text = ord("^") + 2
    assert [decode(row) for row in reader.rows(str(tmp_path / "a.txt"))] == rows
