"""Nothing in a file of records is dropped, cut off or taken for something else in silence."""

import csv
import json
import tracemalloc

import pytest
import torch

from accel import ConfigurationError, DataError, DatasetReader
from accel.data.sources import json_files
from accel.data.sources.records import read_records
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
    monkeypatch.setattr(json_files, "MAX_JSON_ARRAY_CHARACTERS", 20_000_000)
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


def test_a_corpus_without_the_field_is_not_read_as_prose(tmp_path, caplog):
    with pytest.raises(DataError, match=r"no field 'text', only 'body'.*format: 'plain'"):
        corpus(write_json_lines(tmp_path / "a.jsonl", [{"body": "a"}]))
    path = write_json_lines(tmp_path / "a.txt", [{"body": "a"}])
    assert corpus(path) == '{"body": "a"}|'
    assert "looks like JSON Lines" in caplog.text
    assert corpus(path, text_field="body") == "a|"


@pytest.mark.parametrize(
    ("mode", "rows"),
    [("packed", ["^ab|", "|^cd", "defg", "g|"]), ("paragraphs", ["^ab|", "^cde", "efg|"])],
)
def test_each_paragraph_opens_with_the_start_of_text(tmp_path, mode, rows):
    (tmp_path / "a.txt").write_text("ab\n\ncdefg\n")
    reader = DatasetReader.from_config({"type": "text", "sequence_length": 3, "mode": mode})
    reader.tokenizer.start_of_text = ord("^") + 2
    assert [decode(row) for row in reader.rows(str(tmp_path / "a.txt"))] == rows
