"""Greedy generation, against taking the likeliest token of a whole pass over one text at a time."""

import pytest
import torch

import accel
from tests.models import tuning
from tests.models.tuning import Case

PROMPTS = [[5, 6], [7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18], [20], [9, 9]]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return tuning.save_models(tmp_path_factory.mktemp("hub"))


def one_by_one(model, prompt, count):
    answer = []
    while len(answer) < count and len(prompt + answer) <= (model.longest_input or 99):
        if model.task == "seq2seq":
            fields = {"tokens": torch.tensor([prompt]), "decoder_tokens": torch.tensor([answer], dtype=torch.long)}
        else:
            fields = {"tokens": torch.tensor([prompt + answer])}
        token = int(model(**fields)["logits"][0, -1].argmax())
        if token in model.stop_tokens:
            break
        answer.append(token)
    return answer


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "transformer_lm"])
def test_generation_is_greedy_and_keeps_within_the_positions(hub, name):
    if name == "transformer_lm":
        torch.manual_seed(0)
        model = accel.Model.from_config({"type": name, "hidden_size": 16, "max_length": 16, "tie_embeddings": False})
    else:
        model = Case("seq2seq" if name == "t5" else "causal_lm").build(hub / name)
        model.pretrained.generation_config.update(do_sample=True, repetition_penalty=5.0)
    model.eval()
    expected = [one_by_one(model, prompt, 8) for prompt in PROMPTS]
    assert model.generate(PROMPTS, 8) == expected

    stop = expected[0][-1]
    assert model.generate(PROMPTS, 8, [stop]) == [text[: [*text, stop].index(stop)] for text in expected]


def test_a_classifier_does_not_generate(hub):
    with pytest.raises(accel.ConfigurationError, match="does not generate text"):
        Case("sequence_classification").build(hub / "bert").generate(PROMPTS, 8)
