import csv
import gzip
import io
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel import DataError, DatasetReader
from accel.data.sources.conll import looks_like_conll, read_conll
from accel.data.sources.records import read_records

PROSE = "Première ligne\nsecond line\n\nA much longer paragraph, which needs rows.\n"
EXAMPLES = [("pos", 'Très bien, "vraiment"'), ("neg", "no; not good"), ("pos", "fine")]
CSV = 'text,label\n"Très bien, ""vraiment""",pos\nno; not good,neg\nfine,pos\n'
JSONL = "".join(json.dumps({"text": text, "label": label}) + "\n" for label, text in EXAMPLES)


def decode(tokens):
    return bytes(token - 2 if token > 1 else ord("|") for token in tokens).decode()


def read_labelled(path, **options):
    reader = DatasetReader.from_config({"type": "labelled_text", **options})
    rows = list(reader.read(str(path)))
    return [(reader.labels.names[row["labels"]], decode(row["tokens"][:-1])) for row in rows]


@pytest.mark.parametrize("mode", ["packed", "paragraphs", "lines"])
@pytest.mark.parametrize(
    "saved",
    [
        PROSE.encode(),
        ("\n\n" + PROSE.replace("\n\n", "\n \n\n")).replace("\n", " \r\n").encode("utf-16"),
        gzip.compress(PROSE.encode("utf-8-sig")),
    ],
    ids=range(3),
)
def test_text_gives_every_token_once_as_a_label(tmp_path, mode, saved):
    (path := tmp_path / "a.txt").write_bytes(saved)
    reader = DatasetReader.from_config({"type": "text", "sequence_length": 16, "mode": mode})
    dataset, streamed = pickle.loads(pickle.dumps(reader.load(str(path)))), list(reader.read(str(path)))
    wanted = PROSE.strip().replace("\n\n", "|") + "|"
    assert decode([t for row in streamed for t in row["labels"]]) == (
        wanted.replace("\n", "|") if mode == "lines" else wanted
    )
    assert dataset.lengths.tolist() == [len(row["tokens"]) for row in streamed] and max(dataset.lengths) == 16
    assert (min(dataset.lengths[:-1]) == 16) == (mode == "packed")
    for index, row in enumerate(streamed):
        assert (
            dataset[index]["tokens"].tolist() == row["tokens"].tolist()
            and (row["tokens"][1:] == row["labels"][:-1]).all()
        )


def test_text_is_tokenised_once_and_again_when_it_changes(tmp_path, caplog):
    caplog.set_level("INFO", "accel")
    reader, path = DatasetReader.from_config("text"), tmp_path / "a.txt"
    path.write_text("one " * 50_000)
    assert [int(reader.load(str(path)).lengths.sum()) for _ in range(2)] == [200_000] * 2
    path.write_text("two")
    assert decode(reader.load(str(path))[0]["labels"]) == "two|" and caplog.text.count("Tokenising") == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", "My reviews\n\n" + CSV.replace("text,label", " Text ,LABEL") + ",\n\n"),
        ("a.csv", 'sep=;\nid;label;text;\n1;pos;"Très bien, ""vraiment""";\n2;neg;"no; not good";\n3;pos ;fine;\n'),
        ("a.csv", CSV.replace("\nfine", "\n# a note\ntext,label\nfine")),
        ("a.tsv", 'text\tlabel\nTrès bien, "vraiment"\tpos\nno; not good\tneg\nfine\tpos'),
        ("download", 'text\tlabel\n"Très bien, ""vraiment"""\tpos\nno; not good\tneg\nfine\tpos'),
        ("a.jsonl", "\n" + JSONL.replace("\n", "\n\n").replace('"text"', '"Text"')),
        ("a.json", json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2)),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_labelled_text_reads_however_it_was_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_labelled(tmp_path / name, encoding=encoding if encoding == "cp1252" else None) == EXAMPLES


def test_a_bare_quote_in_tsv_does_not_swallow_rows(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tlabel\n"open\t1\nclosed"\t0.0\n')
    assert read_labelled(path) == [("1", '"open'), ("0", 'closed"')]


def test_other_scripts_are_refused_until_the_encoding_is_given(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("text,label\nочень хорошо,pos\n".encode("cp1251"))
    with pytest.raises(DataError, match=r"line 2 is not valid utf-8.*`encoding`"):
        read_labelled(path)
    assert read_labelled(path, encoding="cp1251") == [("pos", "очень хорошо")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no examples"),
        (b"text,label\n", "no examples"),
        (b"texts,label\na,b\n", "no field 'text'.*Did you mean 'texts'"),
        (b"Export;;\n\nid;review;mood\n1;a;b\n", r"line 3\): has no field 'label', only 'id', 'review', 'mood'"),
        (b"text,label\nfine,pos\nwell, fine,pos\n", "line 3: has 3 fields"),
        (b'text,label\n"open,pos\nfine,pos\n', "line 2: a quoted value is not closed"),
        (b"text,label\nfine,\n", "line 2: the label is missing"),
        (b"text,label\n,pos\n", "line 2: 'text' is empty"),
        (b"text,label,Label\na,b,c\n", None),
        (b'{"text": "a", "label": 1}\n{"text": "b"\n', "line 2: is not valid JSON"),
        (b'{"text": "a", "label": [1]}\n', "line 1: a label must be"),
        (b'text,label\na,"[1, 2]"\n', "line 2: a label must be.*not the list"),
        (b'{"text": "a", "label": 1, "label": 2}\n', "line 1: has more than one field named 'label'"),
        (b"text,label\na,0\nb,1\nc,NA\n", r"line 4: the label is missing \(NA\)"),
        (b'[{"text": "a", "label": 1},\n 7]', "line 2: expected an object"),
        (b'{"text": ' + b"[" * 100_000, "too deep"),
        (b"PK\x03\x04....", "workbook"),
        (b"text,label\n" + b"a" * 99 + b"\0,b\n", "line 2 holds a NUL"),
    ],
    ids=range(18),
)
def test_bad_labelled_file_names_the_line(tmp_path, content, message):
    (path := tmp_path / "data").write_bytes(content)
    if message is None:  # an exact name wins over one in another case
        assert read_labelled(path) == [("b", "a")]
        return
    with pytest.raises(DataError, match=message):
        read_labelled(path)


def test_labels_that_differ_in_case_are_one_or_two_as_the_config_says(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\na,Mb\nb,Mb\nc,MB\n")
    with pytest.raises(DataError, match=r"line 4: the labels 'Mb', 'MB' differ only in case.*`labels`"):
        read_labelled(path)
    assert [label for label, _ in read_labelled(path, labels=["MB", "Mb"])] == ["Mb", "Mb", "MB"]
    assert [label for label, _ in read_labelled(path, labels=["mb"])] == ["mb"] * 3
    with pytest.raises(DataError, match="line 2: the label 'Mb' is not one of"):
        read_labelled(path, labels=["MB", "mb"])


def test_label_outside_the_list_is_refused_and_long_pairs_are_cut(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,other,label\n" + "a" * 50 + ",bb,postive\n")
    with pytest.raises(DataError, match=r"line 2.*Did you mean 'positive'"):
        read_labelled(path, labels=["negative", "positive"])
    assert read_labelled(path, pair_field="other", sequence_length=8) == [("postive", "aaaa|bb")]


@given(
    st.lists(st.text('ab ,;"\né#', min_size=1, max_size=8).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from(",;|"),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, separator):
    csv.writer(buffer := io.StringIO(), delimiter=separator).writerows(
        [["text", "label"], *([text, "x"] for text in texts)]
    )
    (path := tmp_path_factory.getbasetemp() / "table.csv").write_text(buffer.getvalue(), newline="")
    assert [record.values[0] for record in read_records(str(path), ["text", "label"])] == texts


@pytest.mark.parametrize("gap", [" ", "\t", "   "])
def test_conll_columns_are_read_and_a_short_line_is_named(tmp_path, gap):
    text = "-DOCSTART- -X- O\n\nAnn NNP B-PER\n# # O \n\n\n# id = 2\nHi UH O".replace("NNP ", "NNP" + gap)
    text = text.replace("Ann ", "Ann" + gap)
    (path := tmp_path / "train.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert looks_like_conll(str(path), None)
    assert [record.values for record in read_conll(str(path), None)] == [
        (["Ann", "#"], ["B-PER", "O"]),
        (["Hi"], ["O"]),
    ]
    path.write_text(text + "\nthere O")
    with pytest.raises(DataError, match="line 9: has 2 columns, and should have 3"):
        list(read_conll(str(path), None))
