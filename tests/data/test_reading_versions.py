"""A run goes on with the examples that it began with; and what each reader asks of a model."""

import pytest
import tokenizers
import transformers

from accel import ConfigurationError, DatasetReader
from accel.data.corpus_reading import stored_state
from accel.experiment.config import Config
from tests.data.corpus_support import everything, plain, write
from tests.support import make_config

WORDS = ["Ann", "met", "the", "Bob", "of", "Rome"]
TAGS = ["B-PER", "O", "O", "B-PER", "O", "B-LOC"]
START, END, MASK, UNKNOWN = range(4)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It starts a text with a token of its own, and a space is part of the word after it."""
    names = ["<s>", "</s>", "<mask>", "<unk>", *WORDS, *(f"Ġ{word}" for word in WORDS)]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", START), ("</s>", END)]
    )
    folder = tmp_path_factory.mktemp("tokenizer")
    special = {"bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    return {"type": "huggingface", "model_name": str(folder)}


def old_and_new(tmp_path, path, section, old_state):
    """The readers of a run that version 1 stored, and of one that began today; each after a resume."""
    config = make_config(tmp_path) | {"dataset_reader": section, "validation_dataset_reader": section}
    experiment = Config.load(config | {"train_data_path": path}).parse()
    for state in (old_state, stored_state(experiment.build_reader())):
        resumed = experiment.build_reader(stored_state(experiment.build_reader(state)))
        assert everything(resumed.load(path)) == plain(experiment.evaluation_reader(resumed).read(path))
        yield resumed


def test_an_old_run_of_text_gets_no_start_token(tmp_path, tokenizer):
    path = tmp_path / "a.txt"
    path.write_text("Ann met\n\nBob\n")
    old, new = old_and_new(tmp_path, str(path), {"type": "text", "tokenizer": tokenizer}, {})
    assert everything(old.load(str(path))) == [{"tokens": [END, 4, 11, END, 7], "labels": [4, 11, END, 7, END]}]
    assert everything(new.load(str(path)))[0]["tokens"] == [START, 4, 11, END, START, 7]
    assert [(query.place[-6:], query.tokens) for query in new.queries(str(path))] == [
        ("line 1", [START, 4, 11]),
        ("line 3", [START, 7]),
    ]


def test_an_old_run_of_text_reads_records_as_prose(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "hi"}])
    readers = old_and_new(tmp_path, path, {"type": "text"}, {})
    assert [reader.tokenizer.decode(everything(reader.load(path))[0]["labels"]) for reader in readers] == [
        '{"text": "hi"}',
        "hi",
    ]


def test_an_old_run_of_tagged_words_cuts_a_long_sentence_off(tmp_path, tokenizer):
    path = write(tmp_path / "a.jsonl", [{"words": WORDS, "tags": TAGS}])
    section = {"type": "tagged_words", "tokenizer": tokenizer, "sequence_length": 5}
    old, new = old_and_new(tmp_path, path, section, {"labels": ["B-LOC", "B-PER", "O"]})
    assert everything(old.load(path)) == [
        {"tokens": [START, 4, 5, 6, END], "mask": [1] * 5, "labels": [-100, 1, 2, 2, -100]}
    ]
    rows = everything(new.load(path))
    assert [row["tokens"] for row in rows] == [[START, 10, 11, 12, END], [START, 13, 14, 15, END]]

    (tmp_path / "words.conll").write_text("\n".join(WORDS))
    for untagged in (write(tmp_path / "b.jsonl", [{"words": " ".join(WORDS)}]), str(tmp_path / "words.conll")):
        (query,) = new.queries(untagged)
        assert (query.words, query.positions) == (WORDS, [[1, 2, 3]] * 2)
        assert [row["tokens"] for row in query.rows] == [row["tokens"] for row in rows]


def test_an_old_run_of_masked_text_hides_unknown_words_too(tmp_path, tokenizer):
    path = tmp_path / "a.txt"
    path.write_text("Ann nobody")
    section = {"type": "masked_text", "tokenizer": tokenizer, "mask_probability": 1}
    old, new = old_and_new(tmp_path, str(path), section, {})
    labels = [reader.randomize(reader.load(str(path))[0], (1,))["labels"].tolist() for reader in (old, new)]
    assert labels == [[-100, 4, UNKNOWN, -100], [-100, 4, -100, -100]]
    path.write_text("Ann<mask>")
    assert [query.positions for query in new.queries(str(path))] == [[[2]]]


def test_rules_from_a_later_release_are_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="Upgrade accel"):
        Config.load(make_config(tmp_path)).parse().build_reader({"accel_reading_version": 99})


def test_records_without_labels_are_queries(tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text("source,target\nAnn,Bob\nmet,\n")
    pairs = DatasetReader.from_config({"type": "text_pairs", "tokenizer": tokenizer})
    assert [(query.tokens, query.reference) for query in pairs.queries(str(tmp_path / "a.csv"))] == [
        ([START, 4, END], "Bob"),
        ([START, 5, END], None),
    ]
    labelled = DatasetReader.from_config({"type": "labelled_text", "max_instances": 1})
    queries = labelled.queries(write(tmp_path / "b.jsonl", [{"text": "a"}, {"text": "b", "label": []}]))
    assert [query.rows for query in queries] == [[{"tokens": [token, 1], "mask": [1, 1]}] for token in (99, 100)]
