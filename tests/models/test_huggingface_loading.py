"""Configs, files and readers that a Hugging Face model meets, each against transformers used directly."""

import json
import statistics

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import accel
from accel.checkpoint.pretrained_layout import as_pretrained
from accel.checkpoint.sources import open_saved
from accel.checkpoint.tensors import TensorSource
from accel.data.collation import collate
from accel.models.huggingface import HuggingfaceModel
from tests.models.architectures import ARCHITECTURES, VOCABULARY, Architecture
from tests.support import logged, write_rows

WORDS = "[CLS] [PAD] [SEP] [UNK] [MASK] of the film was good bad far paris new york ##s".split()  # noqa: SIM905
BY_NAME = {architecture.name: architecture for architecture in ARCHITECTURES}


def word_pieces():
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def byte_pairs(starts_texts=False):
    """Like GPT-2's, in which 'Ġ' is the space before a word; or like Llama's, with a token before each text."""
    pieces = ["<s>", "<pad>", "</s>", *"ofthe?Ġ", "of", "th", "the", "Ġof", "Ġthe"]
    merges = [("o", "f"), ("t", "h"), ("th", "e"), ("Ġ", "of"), ("Ġ", "the")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    if not starts_texts:
        return hf.RobertaTokenizer(vocab=vocabulary, merges=merges)
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def saved(folder, model_type, task, tokenizer=None, **options):
    Architecture(model_type, task, options).save(folder / "model")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder / "model")
    return str(folder / "model")


def reader_of(kind, name, tokenizer_options=None, **options):
    tokenizer = {"type": "huggingface", "model_name": str(name), "options": tokenizer_options}
    return accel.DatasetReader.from_config({"type": kind, "tokenizer": tokenizer, **options})


def files_of(model, folder):
    model.save_files(folder)
    return folder / "huggingface"


# Weights


@pytest.mark.parametrize("model_type", ["llama", "mixtral"], ids=["own_name", "renamed"])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_float32_tensors_in_a_half_precision_file_are_not_rounded(tmp_path, model_type, file):
    name = saved(tmp_path, model_type, "causal_lm")
    state = load_file(tmp_path / "model" / "model.safetensors")
    state = {key: value if "0.mlp.up" in key or "moe.gate" in key else value.bfloat16() for key, value in state.items()}
    (tmp_path / "model" / "model.safetensors").unlink()
    (torch.save if file.endswith(".bin") else save_file)(state, tmp_path / "model" / file)
    expected = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = HuggingfaceModel(name, "causal_lm").pretrained
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


def test_type_in_the_config_does_not_round_the_file(tmp_path):
    name = saved(tmp_path, "llama", "causal_lm")
    hf.AutoConfig.from_pretrained(name, dtype="bfloat16").save_pretrained(name)
    state = HuggingfaceModel(name, "causal_lm").pretrained.state_dict()
    torch.testing.assert_close(state, load_file(tmp_path / "model" / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mixtral-causal_lm", "gpt_neox-causal_lm", "nomic_bert-masked_lm"])
def test_stored_weights_are_translated_to_the_models_and_back(tmp_path, name):
    architecture = BY_NAME[name]
    architecture.save(tmp_path / "model")
    model = HuggingfaceModel(str(tmp_path / "model"), architecture.task, pretrained=False)
    stored = open_saved([tmp_path / "model"]).weights
    translated = model.translate_weights(stored).state_dict()
    assert translated.keys() != stored.catalog.tensors.keys()
    assert not model.pretrained.load_state_dict(translated, strict=False).unexpected_keys
    expected = architecture.load(tmp_path / "model").state_dict()
    torch.testing.assert_close(model.pretrained.state_dict(), expected, rtol=0, atol=0)
    again = as_pretrained(TensorSource.of_state_dict(model.state_dict(), "model"), files_of(model, tmp_path))
    torch.testing.assert_close(again.state_dict(), stored.state_dict(), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("count", [1, 2])
def test_folder_of_bin_files_is_a_source_of_weights(tmp_path, count):
    state = {"a": torch.rand(2), "b": torch.rand(3)}
    if count == 1:
        torch.save(state, tmp_path / "pytorch_model.bin")
    else:
        for key, value in state.items():
            torch.save({key: value}, tmp_path / f"pytorch_model-{key}.bin")
        index = {"weight_map": {key: f"pytorch_model-{key}.bin" for key in state}}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    torch.testing.assert_close(open_saved([tmp_path]).weights.state_dict(), state)


@pytest.mark.parametrize("index", [[], {"weight_map": ["a"]}, {"weight_map": {"a": 1}}])
def test_damaged_index_is_named(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(accel.ConfigurationError, match=r"index\.json: is damaged"):
        open_saved([tmp_path])


def test_added_tokens_get_rows_and_the_old_rows_stay(tmp_path):
    tokenizer = word_pieces()
    tokenizer.add_tokens([f"<{number}>" for number in range(30)])
    name = saved(tmp_path, "gpt2", "causal_lm", tokenizer)
    model = HuggingfaceModel(name, "causal_lm", dataset_reader=reader_of("text", name, sequence_length=8))
    rows = model.pretrained.get_input_embeddings().weight
    assert len(rows) == hf.AutoConfig.from_pretrained(files_of(model, tmp_path)).vocab_size == len(WORDS) + 30
    assert rows is model.pretrained.lm_head.weight
    assert torch.equal(rows[:VOCABULARY], hf.AutoModel.from_pretrained(name).wte.weight)


def test_weights_that_the_body_lacks_are_warned_of(tmp_path, caplog):
    HuggingfaceModel(saved(tmp_path, "qwen3", "causal_lm"), "causal_lm", config={"num_hidden_layers": 3})
    assert "no weights for model.layers.2" in caplog.text


def test_dry_run_builds_the_model_with_added_tokens_and_without_memory(tmp_path):
    tokenizer = word_pieces()
    tokenizer.add_tokens([f"<{number}>" for number in range(30)])
    name = saved(tmp_path, "mixtral", "causal_lm", tokenizer)
    reader = reader_of("text", name, sequence_length=8)
    with torch.device("meta"):
        model = HuggingfaceModel(name, "causal_lm", dataset_reader=reader)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert len(model.pretrained.lm_head.weight) == len(tokenizer)


def test_truncated_file_is_named(tmp_path):
    name = saved(tmp_path, "gpt2", "causal_lm")
    file = tmp_path / "model" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(accel.ConfigurationError, match=r"model\.safetensors: is truncated"):
        HuggingfaceModel(name, "causal_lm")


OWN_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel


class OwnConfig(GPT2Config):
    model_type = "own"


class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_own_code_runs_only_when_trusted_and_goes_with_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    name = saved(tmp_path, "gpt2", "causal_lm")
    (tmp_path / "model" / "own.py").write_text(OWN_CODE)
    path = tmp_path / "model" / "config.json"
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "own", "auto_map": classes}))
    with pytest.raises(accel.ConfigurationError, match="set `trust_remote_code` to true"):
        HuggingfaceModel(name, "causal_lm")
    for pretrained in (True, False):
        model = HuggingfaceModel(name, "causal_lm", pretrained=pretrained, trust_remote_code=True)
        assert type(model.pretrained).__name__ == "OwnModel"
        files = files_of(model, tmp_path / str(pretrained))
        assert (files / "own.py").read_text() == OWN_CODE
        assert json.loads((files / "config.json").read_text())["auto_map"] == classes


# Configs


def test_changes_reach_the_text_config_and_its_lists_of_layers(tmp_path):
    BY_NAME["gemma3-causal_lm"].save(tmp_path)
    changes = {"num_hidden_layers": 1, "vision_config": {"layer_norm_eps": 0.5}}
    config = HuggingfaceModel(str(tmp_path), "causal_lm", config=changes).pretrained.config
    assert len(config.text_config.layer_types) == config.text_config.num_hidden_layers == 1
    assert (config.vision_config.layer_norm_eps, config.vision_config.hidden_size) == (0.5, 16)


def test_export_has_none_of_the_runs_dropout_or_truncation(tmp_path):
    name = saved(tmp_path, "bert", "sequence_classification", word_pieces(), hidden_dropout_prob=0.25)
    reader = reader_of("labelled_text", name, labels=["a", "b", "c"], sequence_length=4)
    assert len(reader.tokenizer.encode_input("far " * 9, None, 4)["tokens"]) == 4
    changes = {"attention_probs_dropout_prob": 0.5}
    model = HuggingfaceModel(name, "sequence_classification", 0.0, changes, dataset_reader=reader)
    assert {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)} == {0, 0.5}
    files = files_of(model, tmp_path)
    config = hf.AutoConfig.from_pretrained(files)
    assert (config.hidden_dropout_prob, config.attention_probs_dropout_prob) == (0.25, 0.1)
    assert len(Tokenizer.from_file(str(files / "tokenizer.json")).encode("far " * 9).ids) == 11


@pytest.mark.parametrize(
    ("model_type", "task", "options", "message"),
    [
        ("bert", "seq2seq", {}, "can't do the task 'seq2seq'. It can do 'causal_lm', 'masked_lm'"),
        ("xlnet", "causal_lm", {}, "can't do the task 'causal_lm'"),
        ("bart", "masked_lm", {}, "can't do the task 'masked_lm'"),
        ("bert", "masked_lm", {"config": {"is_decoder": True}}, "is_decoder"),
        ("gemma3_text", "causal_lm", {"config": {"use_bidirectional_attention": True}}, "is not causal"),
        ("xlnet", "regression", {"config": {"summary_type": "mean"}}, "would read the padding"),
        ("gpt2", "causal_lm", {"config": {"n_layer": "two"}}, "config.n_layer"),
        ("gpt2", "causal_lm", {"revision": "v2"}, "is a folder"),
    ],
)
def test_model_that_cannot_do_what_is_asked_is_refused(tmp_path, model_type, task, options, message):
    Architecture(model_type, task).config().save_pretrained(tmp_path)
    with pytest.raises(accel.ConfigurationError, match=message):
        HuggingfaceModel(str(tmp_path), task, pretrained=False, **options)


def test_layerdrop_is_refused_where_ranks_must_run_the_same_layers(tmp_path):
    class Lockstep(accel.DdpAccelerator):
        allows_skipped_layers = False

    name = saved(tmp_path, "m2m_100", "seq2seq")
    with pytest.raises(accel.ConfigurationError, match=r"encoder_layerdrop is 0\.05"):
        HuggingfaceModel(name, "seq2seq", ddp_accelerator=Lockstep())
    model = HuggingfaceModel(name, "seq2seq", dropout=0.25, ddp_accelerator=Lockstep())
    assert model.pretrained.config.encoder_layerdrop == 0


def test_roberta_has_two_positions_fewer_than_its_config_says(tmp_path):
    name = saved(tmp_path, "roberta", "masked_lm", word_pieces())
    with pytest.raises(accel.ConfigurationError, match="takes at most 62 tokens"):
        HuggingfaceModel(name, "masked_lm", dataset_reader=reader_of("masked_text", name, sequence_length=63))
    model = HuggingfaceModel(name, "masked_lm", dataset_reader=reader_of("masked_text", name, sequence_length=62))
    tokens = torch.full([1, 62], 7)
    assert model(tokens, tokens)["loss"].isfinite()


@pytest.mark.parametrize(
    ("labels", "refusal", "warning"),
    [
        (["up", "flat", "down"], None, None),
        (["down", "flat", "up"], r"\['up', 'flat', 'down'\]", None),
        (["down", "level", "up"], r"\['up', 'level', 'down'\]", None),
        (["0", "1", "2"], None, "'UP' as '0'"),
        (["down", "up"], None, "another number of labels"),
    ],
)
def test_classes_of_a_trained_head_keep_their_meaning(tmp_path, caplog, labels, refusal, warning):
    name = saved(tmp_path, "bert", "sequence_classification", word_pieces(), id2label={0: "UP", 1: "FLAT", 2: "DOWN"})
    reader = reader_of("labelled_text", name, labels=labels, sequence_length=8)
    caplog.clear()
    if refusal:
        with pytest.raises(accel.ConfigurationError, match=refusal):
            HuggingfaceModel(name, "sequence_classification", dataset_reader=reader)
    else:
        HuggingfaceModel(name, "sequence_classification", dataset_reader=reader)
        assert warning in caplog.text if warning else "WARNING" not in caplog.text


# Batches


def test_padding_is_left_out_of_the_balance_of_experts_and_that_out_of_the_perplexity(tmp_path):
    architecture = BY_NAME["mixtral-causal_lm"]
    architecture.save(tmp_path)
    batch = collate(architecture.rows())
    labels = batch["labels"]
    expected = architecture.load(tmp_path)(batch["tokens"], (labels != -100).long(), labels=labels, shift_labels=labels)
    model = HuggingfaceModel(str(tmp_path), "causal_lm")
    output = model(**batch)
    torch.testing.assert_close(output["loss"], expected.loss)
    perplexity = (expected.loss - 0.5 * expected.aux_loss).exp().item()
    assert model.summarize({name: count.item() for name, count in output["counts"].items()}) == {
        "perplexity": pytest.approx(perplexity, rel=1e-5)
    }


def test_unshifted_labels_are_refused_but_not_a_text_of_one_repeated_token(tmp_path):
    model = HuggingfaceModel(saved(tmp_path, "gpt2", "causal_lm"), "causal_lm")
    with pytest.raises(accel.ConfigurationError, match="would teach the model to copy"):
        model.loss_weight(collate([{"tokens": [5, 6, 7], "labels": [-100, 6, 7]}]))
    assert model.loss_weight(collate([{"tokens": [token] * token, "labels": [token] * token} for token in (3, 5)])) == 8


def test_target_without_positions_is_refused(tmp_path):
    model = HuggingfaceModel(saved(tmp_path, "bart", "seq2seq"), "seq2seq")
    with pytest.raises(accel.ConfigurationError, match="target_length to 64"):
        model.loss_weight(collate([{"tokens": [5], "labels": [6] * 65}]))


@pytest.mark.parametrize("kind", ["huggingface", "text_classifier"])
def test_regression_reports_squared_error_and_correlation(tmp_path, kind):
    name = saved(tmp_path, "bert", "regression", word_pieces())
    texts = ["good", "the film was bad", "new york", "far far paris", "of the films"]
    scores = [2001.5, 1999, 2003.25, 2000, 2002]
    reader = {"type": "labelled_text", "sequence_length": 16, "tokenizer": {"type": "huggingface", "model_name": name}}
    options = {"model_name": name, "dropout": 0} if kind == "huggingface" else {"hidden_size": 8, "num_layers": 1}
    section = {"type": kind, "task": "regression", **options}
    rows = [{"text": text, "label": score} for text, score in zip(texts, scores, strict=True)]
    config = {
        "dataset_reader": reader,
        "train_data_path": write_rows(tmp_path / "rows.jsonl", rows),
        "model": section,
        "data_loader": {"global_batch_size": 5, "batch_size": 2},
        "trainer": {"optimizer": {"type": "sgd", "lr": 0}, "num_epochs": 1},
    }
    metrics = accel.train(config, tmp_path / "run")

    if kind == "huggingface":
        model = hf.AutoModelForSequenceClassification.from_pretrained(name)
    else:
        fitted = accel.DatasetReader.from_config(reader | {"real_labels": True})
        model = accel.Model.from_config(section, dataset_reader=fitted)
        model.load_state_dict(load_file(tmp_path / "run" / "best.safetensors"))
    encoded = [word_pieces()(text, return_tensors="pt") for text in texts]
    predicted = [model(row["input_ids"], row["attention_mask"])["logits"].item() for row in encoded]
    error = statistics.fmean((guess - score) ** 2 for guess, score in zip(predicted, scores, strict=True))
    assert [*logged(tmp_path / "run", "loss"), metrics["training_mean_squared_error"]] == pytest.approx([error] * 2)
    assert metrics["training_pearson"] == pytest.approx(statistics.correlation(predicted, scores), abs=1e-4)


# Tokenizers and readers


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


def test_another_models_tokenizer_is_warned_of(tmp_path, caplog):
    name = saved(tmp_path, "gpt2", "causal_lm", word_pieces())
    other = hf.BertTokenizer(vocab={word: number for number, word in enumerate(reversed(WORDS))})
    other.save_pretrained(tmp_path / "other")
    HuggingfaceModel(name, "causal_lm", dataset_reader=reader_of("text", tmp_path / "other", sequence_length=8))
    assert "numbers its tokens otherwise" in caplog.text
