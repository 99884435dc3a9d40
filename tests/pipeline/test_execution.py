import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel import Microbatch, PipelineAccelerator
from accel.common.ranks import Ranks
from accel.testing.task import build_model, make_rows, pad
from tests.support import on_ranks


def assert_gradients_match(job, model, batches, forward_backward=True, **options):
    """Returns the wrapper. Each of `batches` is one step, compared with the same step on a whole copy of the model."""
    whole = copy.deepcopy(model).to(job.device)
    _, wrapped = PipelineAccelerator(
        example_batch=batches[0], cuda_device=job.device, num_stages=job.world_size, **options
    ).wrap_model(model)
    for batch in batches:
        batch = {key: value.to(job.device) if torch.is_tensor(value) else value for key, value in batch.items()}
        (wanted := whole(**batch)["loss"]).backward()
        if forward_backward:
            loss = Ranks().sum([float(wrapped.forward_backward([Microbatch(batch)]).loss)])[0]
        else:
            (loss := wrapped.model(**batch)["loss"]).backward()
        assert float(loss) == pytest.approx(wanted.item(), abs=1e-5)
        for name, parameter in wrapped.model.named_parameters():
            torch.testing.assert_close(
                parameter.grad, whole.get_parameter(name).grad, atol=1e-5, rtol=1e-4, msg=lambda m, n=name: f"{n}: {m}"
            )
        whole.zero_grad()
        wrapped.model.zero_grad()
    return wrapped


def changing_shapes(options, job):
    batches = [
        pad(make_rows(0, lengths=[length] * (rows - 1) + [2]))
        for rows, length in [(8, 5), (8, 9), (6, 30), (2, 3), (7, 4)]
    ]
    wrapped = assert_gradients_match(job, build_model(), [*batches, pad(make_rows(1))], **options)
    meta = [name for name, parameter in wrapped.module.named_parameters() if parameter.is_meta]
    return wrapped.program.captures, [name for name, _ in wrapped.model.named_parameters()], meta


@pytest.mark.parametrize(
    ("stages", "options"),
    [
        (3, {"num_microbatches": 4, "split_points": ["blocks.1", "blocks.2.up"]}),
        (2, {"num_microbatches": 3, "schedule": "gpipe", "recompute": True}),
        (2, {"num_microbatches": 5, "schedule": "interleaved_1f1b"}),
        (2, {"num_microbatches": 2, "schedule": "interleaved_zero_bubble", "forward_backward": False}),
    ],
)
def test_new_shapes_one_row_few_microbatches_ties_and_skips(stages, options):
    results = on_ranks(partial(changing_shapes, options), stages)
    for captures, held, dropped in results:
        assert captures == 1
        assert held and dropped and not set(held) & set(dropped)
    if "split_points" in options:
        assert [held[:2] for _, held, _ in results[1:]] == [
            ["blocks.1.gate", "blocks.1.shift"],
            ["embed.weight", "blocks.2.gate"],
        ]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.for_evaluation = nn.Linear(4, 4)
        self.table = torch.arange(4.0)

    def forward(self, inputs, mask, labels, names, scale, nothing=None):
        weights = torch.ones_like(mask)
        weights[:, 0] = 3  # a mask that is built in place
        hidden = self.layers[0](inputs["x"] if self.training else self.for_evaluation(inputs["x"]))
        choice, positive = hidden.argmax(-1), hidden > 0
        hidden = self.layers[1](hidden).mul_(2)
        with torch.no_grad():
            level = hidden.mean(-1, keepdim=True)
        hidden += self.table.to(hidden.device) * scale
        hidden = self.layers[2](hidden - level) * positive + F.one_hot(choice, 4)
        return {
            "loss": (((hidden.sum(-1) * mask * weights).sum(1) - labels) ** 2).mean(),
            "counts": {"rows": labels.shape[0]},
        }


def awkward(job):
    torch.manual_seed(0)
    batches = [
        {
            "inputs": {"x": torch.randn(n, n + 1, 4, device=job.device)},
            "mask": torch.rand(n, n + 1),
            "labels": torch.randn(n),
            "names": [f"{n}{i}" for i in range(n)],
            "scale": 0.5,
            "nothing": None,
        }
        for n in (4, 6)
    ]
    whole = copy.deepcopy(model := Awkward()).eval().to(job.device)
    wrapped = assert_gradients_match(job, model, batches, split_points=["layers.1", "layers.2"], num_microbatches=2)
    batch = {key: value.to(job.device) if torch.is_tensor(value) else value for key, value in batches[1].items()}
    with torch.no_grad():
        output = wrapped.model.eval()(**batch)
        assert output["loss"].item() == pytest.approx(whole(**batch)["loss"].item(), rel=1e-5)
    return wrapped.program.captures, float(output["counts"]["rows"])


def test_every_kind_of_input_reaches_its_stage():
    assert on_ranks(awkward, 3) == [(2, 6.0)] * 3


def huggingface(name, job):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 30,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 20,
    }
    model = {
        "gpt2": lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(**sizes, use_cache=False, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        ),
        "bert": lambda: hf.BertForMaskedLM(
            hf.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        ),
        "t5": lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=30,
                d_model=16,
                d_kv=8,
                d_ff=20,
                num_layers=2,
                num_heads=2,
                dropout_rate=0.0,
                decoder_start_token_id=0,
                use_cache=False,
            )
        ),
        "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_key_value_heads=1, use_cache=False)),
    }[name]()
    batches = []
    for length in (7, 11):
        tokens, mask = torch.randint(1, 30, (4, length)), torch.ones(4, length, dtype=torch.long)
        mask[::2, -2:] = 0
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)})
    options = {"num_microbatches": 2, "schedule": "interleaved_zero_bubble"}
    return assert_gradients_match(job, model, batches, **options).program.captures


def all_huggingface(job):
    return [huggingface(name, job) for name in ("gpt2", "bert", "t5", "llama")]


@pytest.mark.slow
def test_gpt2_bert_t5_and_llama_match_one_process():
    assert on_ranks(all_huggingface, time_limit=220) == [[1] * 4] * 2


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


class Uncapturable(nn.Linear):
    def forward(self, x, how):
        hidden = super().forward(x)
        if how == "branch" and hidden.sum() > 0:
            hidden = -hidden
        if how == "function":
            hidden = Reversal.apply(hidden)
        return {"loss": hidden.sum() + (1 / 0 if how == "bug" else 0)}


@pytest.mark.parametrize(
    ("how", "line"),
    [("branch", r"if how == .branch. and hidden.sum\(\) > 0.*torch.where"), ("function", "Reversal.apply")],
)
def test_uncapturable_model_gets_its_line_and_a_way_out(how, line):
    with pytest.raises(accel.ConfigurationError, match=rf"(?s)test_execution.py:\d+: `.*{line}.*torch_fsdp"):
        PipelineAccelerator(example_batch={"x": torch.ones(2, 2), "how": how}).wrap_model(Uncapturable(2, 2))


def test_the_models_own_bug_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        PipelineAccelerator(example_batch={"x": torch.ones(2, 2), "how": "bug"}).wrap_model(Uncapturable(2, 2))


def test_an_example_is_asked_for():
    with pytest.raises(accel.ConfigurationError, match="example_batch"):
        list(PipelineAccelerator().wrap_model(build_model())[1].model.parameters())
