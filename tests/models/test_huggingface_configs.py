"""What a Hugging Face model's config is changed to, and what it is refused for."""

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer

import accel
from accel.models.huggingface.model import HuggingfaceModel
from tests.models.architectures import Architecture
from tests.models.tiny_folders import BY_NAME, files_of, reader_of, saved, word_pieces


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
