import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel import DataError
from accel.data.readers.labelled_text import split_sentence
from tests.data.corpus_support import sentences
from tests.data.test_records import write_table

WORDS = ["Zoë", "can't", ",", '"', "New York", "a\\b", "]"]
TAGS = ["B-PER", "O", "O", "O", "B-LOC", "O", "O"]
CONLLU = """\
# newdoc
# text = I'm #1
1-2|I'm|_|_|_|_|_|_|_|_
1|I|I|PRON|PRP|_|3|nsubj|_|_
2|'m|be|AUX|VBP|_|3|cop|_|_
2.1|am|be|AUX|VBP|_|_|_|3:cop|_
3|#|#|SYM|NN|_|0|root|_|_

1|10 000|10 000|NUM|CD|_|0|root|_|_
""".replace("|", "\t")


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        repr,
        lambda items: repr(tuple(items)),
        lambda items: str(np.array(items)),
        lambda items: repr([*np.array(items)]),
    ],
    ids=["json", "python", "tuple", "array", "scalars"],
)
def test_a_list_in_a_cell_is_a_list(tmp_path, spell):
    rows = [(WORDS * 4, TAGS * 4), (["a", "b"], [3, 0]), (["c"], ["O"])]
    path = write_table(tmp_path / "a.csv", [["words", "tags"], *(map(spell, row) for row in rows)])
    assert sentences(path) == rows


def test_a_sentence_in_brackets_is_no_list(tmp_path):
    rows = [["[ 1 ]", "O O O"], ["( 2 )", "O O O"], ["[sic]", "O"], ["(3)", "O"], ["[4]", "O"]]
    path = write_table(tmp_path / "a.csv", [["words", "tags"], *rows])
    assert sentences(path) == [(words.split(), tags.split()) for words, tags in rows]


@pytest.mark.parametrize("row", [["['a' 'b' ... 'y' 'z']", "O O O O O"], ["[a, b]", "[O, O]"], ['["a", null]', "O O"]])
def test_a_broken_list_is_refused(tmp_path, row):
    with pytest.raises(DataError, match="line 2"):
        sentences(write_table(tmp_path / "a.csv", [["words", "tags"], row]))


@pytest.mark.parametrize("name", ["a.conllu", "a.conll", "download"])
def test_conllu_gives_the_named_columns_of_its_words(tmp_path, name):
    (path := tmp_path / name).write_text(CONLLU)
    assert sentences(path, "words", "upos") == [(["I", "'m", "#"], ["PRON", "AUX", "SYM"]), (["10 000"], ["NUM"])]
    assert sentences(path, "LEMMA", 8)[0] == (["I", "be", "#"], ["nsubj", "cop", "root"])
    with pytest.raises(DataError, match="`tags_field` to one of id, form, lemma, upos"):
        sentences(path)


def test_conllu_plus_names_its_own_columns(tmp_path):
    (path := tmp_path / "a.cupt").write_text("# global.columns = ID FORM NER\n1\tAnn\tB-PER\n")
    assert sentences(path, "form", "ner") == [(["Ann"], ["B-PER"])]


@pytest.mark.parametrize(
    ("layout", "columns", "refusal"),
    [
        ("{word} {tag}", (1, 2), None),
        ("{word} X Y {tag}", (1, 4), None),
        ("{index} {word} {tag}", (2, 3), None),
        ("{index} {word} {tag} O", (2, 3), "any of which may be the tags"),
        ("{tag} {word}", (2, 1), "column 1 holds tags"),
        ("story7 {index} {word} {tag}", (3, 4), "the same throughout"),
    ],
)
def test_conll_columns_are_plain_or_must_be_chosen(tmp_path, layout, columns, refusal):
    words = ["1", "Ann", "sat"]
    tags = ["O", "B-PER", "O"]
    lines = [layout.format(index=index + 1, word=words[index], tag=tags[index]) + "\n" for index in range(3)]
    (path := tmp_path / "a.conll").write_text("# newdoc\n" + "".join(lines))
    assert sentences(path, *columns) == [(words, tags)]
    if refusal is None:
        assert sentences(path) == [(words, tags)]
    else:
        with pytest.raises(DataError, match=rf"{refusal}.*`words_field`.*line 2 has 1="):
            sentences(path)


@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from(["O", "B-X", "I-X"])), min_size=1), st.integers(1, 12))
def test_a_long_sentence_is_split_without_losing_a_word(words, room):
    counts, tags = zip(*words, strict=True)
    runs = split_sentence(counts, tags, room)
    assert [word for run in runs for word in words[run]] == words
    assert all(sum(counts[run]) <= room or len(counts[run]) == 1 for run in runs)


def test_a_sentence_is_split_between_entities():
    tags = ["O", "B-X", "I-X", "I-X", "B-X", "O"]
    assert [tags[run] for run in split_sentence([1] * 6, tags, 3)] == [["O"], ["B-X", "I-X", "I-X"], ["B-X", "O"]]
