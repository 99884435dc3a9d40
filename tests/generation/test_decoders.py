"""Generation in one process, against transformers' own and against a whole pass over one text at a time."""

import pytest
import torch

import accel
from accel.decoding.sampling import Request, Sampling
from accel.generation import generate
from accel.models.huggingface.generation import CachingDecoder
from accel.parallel.wrapped_model import DdpWrappedModel
from tests.mesh import jobs
from tests.models.architectures import Architecture

PROMPTS = [[5, 6], [7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18], [20], [9, 9], [4, 8, 15, 16, 23]]
STOPS = (3, 4, 5)
REQUESTS = [Request(prompt, (7, number), 1 + number % 3, STOPS) for number, prompt in enumerate(PROMPTS)]
SAMPLING = Sampling(temperature=1.3, seed=1)

CACHED = {
    **{name: jobs.architecture(name) for name in ("llama", "qwen3", "gpt2", "gemma2", "deepseek")},
    "sinks and experts": Architecture("gpt_oss", "causal_lm", {"output_router_logits": True}),
    "opt": Architecture("opt", "causal_lm"),
}
OTHERS = {
    "bloom": Architecture("bloom", "causal_lm"),
    "falcon": Architecture("falcon", "causal_lm"),
    "mamba": Architecture("mamba", "causal_lm", {"state_size": 4}),
    "t5": Architecture("t5", "seq2seq", {"decoder_start_token_id": 0}),
}


def build(architecture, folder, **options):
    architecture.save(folder)
    section = {"type": "huggingface", "model_name": str(folder), "task": architecture.task, **options}
    return accel.Model.from_config(section)


def built_in(max_length=16):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_layers": 2, "vocab_size": 41, "max_length": max_length}
    return accel.Model.from_config({"type": "transformer_lm", "tie_embeddings": False, "dropout": 0.5, **sizes})


@torch.no_grad()
def plain_logits(model, prompt, tokens):
    """Return the logits from which each of the new tokens was chosen."""
    model.eval()
    if model.task == "seq2seq":
        fields = {"tokens": torch.tensor([prompt]), "decoder_tokens": torch.tensor([tokens[:-1]], dtype=torch.long)}
    else:
        fields = {"tokens": torch.tensor([prompt + tokens[:-1]])}
    return model(**fields)["logits"][0, -len(tokens) :]


def tokens_of(samples):
    return [[completion.tokens for completion in completions] for completions in samples]


def assert_as_a_plain_pass(model, requests, samples, max_new_tokens):
    for request, completions in zip(requests, samples, strict=True):
        assert len(completions) == request.samples
        for each in completions:
            logits = plain_logits(model, request.tokens, each.tokens) / SAMPLING.temperature
            distribution = torch.distributions.Categorical(logits=logits)
            assert each.log_probs == pytest.approx(distribution.log_prob(torch.tensor(each.tokens)).tolist(), abs=1e-4)
            assert each.entropy == pytest.approx(distribution.entropy().sum().item(), rel=1e-4)
            stops = {*request.stop_tokens, *model.stop_tokens}
            assert stops.isdisjoint(each.answer)
            assert each.tokens[-1] in stops if each.finished else len(each.tokens) == max_new_tokens


@pytest.mark.parametrize("name", CACHED | OTHERS)
def test_an_architecture_generates_as_transformers_does(tmp_path, monkeypatch, name):
    monkeypatch.setattr("accel.decoding.host_linear._SMALLEST_WEIGHT", 300)
    architecture = (CACHED | OTHERS)[name]
    model = build(architecture, tmp_path).train()
    model.pretrained.generation_config.update(do_sample=True, repetition_penalty=5.0)
    assert isinstance(model.generation_decoder(torch.device("cpu"), 20), CachingDecoder) == (name in CACHED)

    wrapped = DdpWrappedModel(model)
    greedy = generate(wrapped, [Request(prompt) for prompt in PROMPTS], 8)
    assert model.training
    theirs = architecture.load(tmp_path).eval()
    theirs.config.output_router_logits = False
    for prompt, [completion] in zip(PROMPTS, greedy, strict=True):
        tokens = torch.tensor([prompt])
        text = theirs.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=8, do_sample=False)[0]
        assert completion.tokens == text[1 if name == "t5" else len(prompt) :].tolist()
    assert model.eval().generate(PROMPTS, 8) == [completion.answer for [completion] in greedy]

    samples = generate(wrapped, REQUESTS, 8, SAMPLING)
    assert_as_a_plain_pass(model, REQUESTS, samples, 8)
    assert tokens_of(generate(wrapped, REQUESTS[::-1], 8, SAMPLING, max_cached_tokens=24))[::-1] == tokens_of(samples)


@pytest.mark.parametrize("name", ["roberta", "xlm", "rwkv"])
def test_samples_follow_the_pass_that_trains_where_transformers_loop_does_not(tmp_path, name):
    model = build(Architecture(name, "causal_lm"), tmp_path)
    assert_as_a_plain_pass(model, REQUESTS, generate(DdpWrappedModel(model), REQUESTS, 4, SAMPLING), 4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    architecture = Architecture("llama", "causal_lm", {"max_position_embeddings": 512, "num_key_value_heads": 1})
    return build(architecture, tmp_path_factory.mktemp("llama"))


def test_a_prompt_runs_once_and_rows_that_have_ended_are_dropped(llama):
    seen = {"embedded": [], "head": []}
    with (
        llama.pretrained.model.embed_tokens.register_forward_hook(lambda _, args, __: seen["embedded"].append(args[0])),
        llama.pretrained.lm_head.register_forward_hook(lambda _, args, __: seen["head"].append(args[0].shape[:-1])),
    ):
        requests = [Request([number] * 9, (number,), 6, STOPS) for number in (7, 8)]
        samples = generate(DdpWrappedModel(llama), requests, 20, SAMPLING)
    lengths = [len(completion.tokens) for completions in samples for completion in completions]
    assert len(set(lengths)) > 3
    assert seen["embedded"][0].shape == (2, 9)
    assert sum(tokens.numel() for tokens in seen["embedded"][1:]) == sum(lengths) - len(lengths)
    assert seen["head"][0].numel() == 2


@pytest.mark.parametrize("steps_between_looks", [1, 8])
def test_long_answers_outgrow_the_first_cache(llama, monkeypatch, steps_between_looks):
    monkeypatch.setattr("accel.decoding.decoder.steps_between_looks", lambda device: steps_between_looks)
    monkeypatch.setattr("accel.decoding.cache._FIRST_CAPACITY", 2)
    samples = generate(DdpWrappedModel(llama), REQUESTS, 27, SAMPLING)
    assert max(len(completion.tokens) for completions in samples for completion in completions) > 16
    assert_as_a_plain_pass(llama, REQUESTS, samples, 27)


def test_a_model_without_a_cache_samples_alike_in_any_waves():
    model = built_in(max_length=32)
    samples = generate(DdpWrappedModel(model), REQUESTS, 8, SAMPLING)
    assert_as_a_plain_pass(model, REQUESTS, samples, 8)
    assert tokens_of(generate(DdpWrappedModel(model), REQUESTS, 8, SAMPLING, max_cached_tokens=1)) == tokens_of(samples)


@pytest.mark.parametrize("name", ["gpt2", "falcon", "transformer_lm"])
def test_each_row_keeps_within_the_positions(tmp_path, name):
    sizes = {"gpt2": {"n_positions": 16}, "falcon": {"max_position_embeddings": 16}}
    model = build(Architecture(name, "causal_lm", sizes[name]), tmp_path) if name in sizes else built_in()
    model.stop_tokens = []
    prompts = [[7] * length for length in (2, 12, 16, 17)]
    samples = generate(DdpWrappedModel(model), [Request(prompt) for prompt in prompts], 8)
    assert [(len(each.tokens), each.finished) for [each] in samples] == [(8, False), (5, False), (1, False), (0, False)]
    for prompt, [each] in zip(prompts[:3], samples, strict=False):
        assert plain_logits(model, prompt, each.tokens).argmax(-1).tolist() == each.tokens


def test_rotary_frequencies_that_follow_the_length_are_each_rows_own(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 10}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, **factors}
    model = build(Architecture("llama", "causal_lm", {"rope_parameters": rope}), tmp_path).eval()
    assert model.generate(PROMPTS, 4) == [model.generate([prompt], 4)[0] for prompt in PROMPTS]


def test_half_precision_stays_near_and_leaves_no_copies_without_gradients(llama):
    wrapped = DdpWrappedModel(llama)
    wrapped.options = accel.TrainingOptions(amp_dtype=torch.bfloat16)
    with wrapped.autocast():
        [[completion]] = generate(wrapped, [Request(PROMPTS[1])], 6)
        llama(tokens=torch.tensor([PROMPTS[1]]))["logits"].sum().backward()
    assert all(parameter.grad is not None for parameter in llama.parameters())
    expected = plain_logits(llama, PROMPTS[1], completion.tokens).log_softmax(-1)
    assert completion.log_probs == pytest.approx(expected[range(len(expected)), completion.tokens].tolist(), abs=0.1)


class Echo(accel.Model):
    def generate(self, prompts, max_new_tokens, stop_tokens=()):
        return [list(prompt[:max_new_tokens]) for prompt in prompts]


def test_a_models_own_generate_gives_the_greedy_answers():
    samples = generate(DdpWrappedModel(Echo()), [Request(prompt, samples=2) for prompt in PROMPTS[:2]], 3)
    assert [(each.answer, each.finished) for _, each in samples] == [([5, 6], True), ([7, 8, 9], False)]
    with pytest.raises(accel.ConfigurationError, match="Echo has its own `generate`"):
        generate(DdpWrappedModel(Echo()), REQUESTS, 3, SAMPLING)


def test_what_cannot_be_generated_is_refused(llama, tmp_path):
    assert generate(DdpWrappedModel(llama), [], 3) == []
    with pytest.raises(accel.ConfigurationError, match="prompt 1 has no tokens"):
        generate(DdpWrappedModel(llama), [Request([4]), Request([])], 3)
    with pytest.raises(accel.ConfigurationError, match="max_new_tokens must be"):
        generate(DdpWrappedModel(llama), REQUESTS, 0)
    with pytest.raises(accel.ConfigurationError, match="does not generate text"):
        build(Architecture("bert", "sequence_classification"), tmp_path).generate(PROMPTS, 8)


class WithCommonNames(accel.Model):
    """Its members have the names that a user's model is likely to have."""

    task = "causal_lm"

    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Embedding(jobs.WORDS, 8)
        self.decoder = torch.nn.Linear(8, jobs.WORDS)
        self.validation_metric = torch.nn.CrossEntropyLoss()

    def rollout(self, tokens):
        return self.decoder(self.encoder(tokens))

    def forward(self, tokens, labels=None):
        logits = self.rollout(tokens)
        return {"logits": logits} if labels is None else {"loss": self.validation_metric(logits.mT, labels)}


def test_a_users_model_keeps_the_common_names_for_itself(tmp_path):
    model = WithCommonNames()
    loader = accel.DataLoader(jobs.TextsReader(model.task), __file__, accel.LoaderSettings(global_batch_size=5))
    trainer = accel.GradientDescentTrainer(model, loader, tmp_path, accel.TrainerSettings(max_steps=1))
    trainer.train()
    assert_as_a_plain_pass(model, REQUESTS, generate(trainer.wrapped, REQUESTS, 4, SAMPLING), 4)
