"""A run goes on with the examples that it began with; and what each reader asks of a model."""

import pytest
import tokenizers
import transformers

from accel import DatasetReader
from accel.common.devices import HOST
from accel.common.storage.files import write_json
from accel.data.cached_reader import stored_state
from accel.migrations.runs import read_run
from accel.run.config import Config
from accel.training.run_folder import RunFolder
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
    """The readers of a run that the first release stored, and of one that began today; each after a resume."""
    config = make_config(tmp_path) | {"dataset_reader": section, "validation_dataset_reader": section}
    config["train_data_path"] = path
    write_json(tmp_path / "run.json", {"format_version": 1, "global_batch_size": 1, "reader_state": old_state})
    record = read_run(RunFolder(tmp_path), config, HOST)
    today = Config(config, "config").parse()
    runs = [(Config(config, "config", record.pins).parse(), record.reader_state), (today, None)]
    for experiment, state in runs:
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


def test_a_tag_of_padding_is_no_class(tmp_path, tokenizer):
    path = write(tmp_path / "a.jsonl", [{"words": WORDS[:3], "tags": [1, -100, 0]}])
    section = {"type": "tagged_words", "tokenizer": tokenizer}
    old, new = old_and_new(tmp_path, path, section, {"labels": ["-100", "0", "1"], "accel_reading_version": 2})
    assert new.labels.names == ["0", "1"]
    assert everything(new.load(path))[0]["labels"] == [-100, 1, -100, 0, -100]
    assert everything(old.load(path))[0]["labels"] == [-100, 2, 0, 1, -100]


def test_an_old_run_of_masked_text_hides_unknown_words_too(tmp_path, tokenizer):
    path = tmp_path / "a.txt"
    path.write_text("Ann nobody")
    section = {"type": "masked_text", "tokenizer": tokenizer, "mask_probability": 1}
    old, new = old_and_new(tmp_path, str(path), section, {})
    labels = [reader.randomize(reader.load(str(path))[0], (1,))["labels"].tolist() for reader in (old, new)]
    assert labels == [[-100, 4, UNKNOWN, -100], [-100, 4, -100, -100]]
    path.write_text("Ann<mask>")
    assert [query.positions for query in new.queries(str(path))] == [[[2]]]


def test_a_run_that_took_json_in_a_txt_file_for_prose_goes_on_so(tmp_path):
    for name, wanted in {"a.txt": '{"text": "hi"}', "a.jsonl": "hi"}.items():
        (path := tmp_path / name).write_text('{"text": "hi"}')
        readers = old_and_new(tmp_path, str(path), {"type": "text"}, {"accel_reading_version": 2})
        texts = [reader.tokenizer.decode(everything(reader.load(str(path)))[0]["labels"]) for reader in readers]
        assert texts == [wanted, "hi"]


def test_an_old_run_of_chats_keeps_its_empty_answers(tmp_path, tokenizer):
    chats = [[{"role": "user", "content": "Ann"}, {"role": "assistant", "content": answer}] for answer in ("", "Bob")]
    path = write(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    template = "{% for turn in messages %}<s>{{ turn.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
    section = {"type": "chat", "tokenizer": tokenizer, "chat_template": template}
    readers = old_and_new(tmp_path, path, section, {"accel_reading_version": 2})
    assert [len(everything(reader.load(path))) for reader in readers] == [2, 1]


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
