"""Readers with a Hugging Face tokenizer, against that tokenizer used directly."""

import pytest
import torch
import transformers as hf

import accel
from tests.models.architectures import Architecture
from tests.models.tiny_folders import WORDS, byte_pairs, reader_of, word_pieces
from tests.support import write_rows


def test_each_text_starts_with_the_token_that_the_tokenizer_puts_there(tmp_path):
    tokenizer = byte_pairs(starts_texts=True)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("of the\nthe\n")
    rows = list(reader_of("text", tmp_path, mode="lines").read(str(tmp_path / "text.txt")))
    assert [row["tokens"].tolist() for row in rows] == tokenizer(["of the", "the"])["input_ids"]
    assert [row["labels"][-1] for row in rows] == [tokenizer.eos_token_id] * 2


@pytest.mark.parametrize("takes_the_option", [True, False])
def test_split_words_keep_the_space_before_them(tmp_path, takes_the_option):
    tokenizer = byte_pairs(starts_texts=not takes_the_option)
    tokenizer.save_pretrained(tmp_path)
    path = write_rows(tmp_path / "rows.jsonl", [{"words": ["of", "the"], "tags": ["A", "B"]}])
    (row,) = reader_of("tagged_words", tmp_path).read(path)
    assert row["tokens"] == tokenizer(" of the")["input_ids"]
    assert row["labels"][:3] == [-100, 0, 1]


def test_every_word_has_its_tag_in_some_row(tmp_path):
    word_pieces().save_pretrained(tmp_path)
    words = ["the", "\u200b", "films", "of", "new", "york", "film" + "s" * 9, "far"]
    tags = ["O", "B-X", "O", "O", "B-LOC", "I-LOC", "B-X", "O"]
    reader = reader_of("tagged_words", tmp_path, sequence_length=8)
    path = write_rows(tmp_path / "rows.jsonl", [{"words": words, "tags": tags}])
    rows = list(reader.read(path))
    found = [[reader.labels.names[label] for label in row["labels"] if label != -100] for row in rows]
    assert found == [tags[:4], tags[4:6], tags[6:7], tags[7:]]
    assert max(len(row["tokens"]) for row in rows) == 8
    assert reader.cut_off[path].limits["sequence_length"].tokens_cut == 4


def test_text_pairs_count_what_is_cut_off(tmp_path, caplog):
    word_pieces().save_pretrained(tmp_path)
    path = write_rows(tmp_path / "rows.jsonl", [{"source": "far " * 9, "target": "good " * 4}])
    (row,) = reader_of("text_pairs", tmp_path, sequence_length=6, target_length=5).read(path)
    assert (len(row["tokens"]), len(row["labels"]), row["labels"][-1]) == (6, 5, WORDS.index("[SEP]"))
    assert "`sequence_length` by 5" in caplog.text
    assert "`target_length` by 1" in caplog.text


def test_languages_come_from_the_options_and_a_wrong_code_is_refused(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁ja", "▁oui"]
    hf.MBart50Tokenizer(vocab=[(piece, -1.0) for piece in pieces]).save_pretrained(tmp_path)
    languages = {"src_lang": "de_DE", "tgt_lang": "fr_XX"}
    path = write_rows(tmp_path / "rows.jsonl", [{"source": "ja", "target": "oui"}])
    (row,) = reader_of("text_pairs", tmp_path, languages).read(path)
    expected = hf.AutoTokenizer.from_pretrained(tmp_path, **languages)("ja", text_target="oui")
    assert (row["tokens"], row["labels"]) == (expected["input_ids"], expected["labels"])
    with pytest.raises(accel.ConfigurationError, match="tgt_lang 'fr' is none of its languages"):
        reader_of("text_pairs", tmp_path, languages | {"tgt_lang": "fr"})


def test_special_tokens_within_a_text_are_never_hidden(tmp_path):
    word_pieces().save_pretrained(tmp_path)
    reader = reader_of("masked_text", tmp_path, mask_probability=1)
    row = reader.randomize(reader.instance(torch.tensor([7, WORDS.index("[UNK]"), 8]).numpy()), (0,))
    assert row["labels"].tolist() == [-100, 7, -100, 8, -100]


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "t5", "llama"])
def test_folder_without_a_tokenizer_is_refused(tmp_path, model_type):
    Architecture(model_type, "causal_lm").config().save_pretrained(tmp_path)
    with pytest.raises(accel.ConfigurationError, match="tokenizer"):
        reader_of("text", tmp_path)
