"""Tiny jobs that train on a mesh, and plain loops on transformers to compare them with."""

import json
import random
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F

import accel
from accel.common.ranks import Ranks
from tests.models.architectures import Architecture

RATE = 0.3
STEP_ROWS = 5
WORDS = 41
"""No number of ranks divides it."""
_FOUR_HEADS = {"vocab_size": WORDS, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 4}
_GROUPED = _FOUR_HEADS | {"num_attention_heads": 8}

ARCHITECTURES = {
    "llama": ("llama", _GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", _GROUPED | {"use_sliding_window": True, "max_window_layers": 1}),
    "gpt2": ("gpt2", {"vocab_size": WORDS, "n_head": 4}),
    "gemma2": ("gemma2", _GROUPED | {"final_logit_softcapping": 3.0}),
    "phi3": ("phi3", {"vocab_size": WORDS}),
    "neox": ("gpt_neox", {"vocab_size": WORDS}),
    "mixtral": ("mixtral", {"vocab_size": WORDS}),
    "sinks": ("granite_swa", {"vocab_size": WORDS}),
    "deepseek": (
        "deepseek_v2",
        {"kv_lora_rank": 6, "q_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
        | {"vocab_size": WORDS, "first_k_dense_replace": 1, "head_dim": 4},
    ),
}


def architecture(name):
    model_type, options = ARCHITECTURES[name]
    return Architecture(model_type, "causal_lm", options)


def saved(folder, name):
    """With biases and norms that aren't all alike, so that a misplaced one shows."""
    path = Path(folder, name)
    if not path.exists():
        architecture(name).save(path)
        model = architecture(name).load(path)
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
        model.save_pretrained(path)
    return path


def _texts():
    """Ragged, and most of them with the same beginning."""
    draws = random.Random(0)

    def text(low, high):
        return [draws.randrange(3, WORDS) for _ in range(draws.randint(low, high))]

    prefix = text(4, 4)
    return [(prefix * (number % 3 > 0) + text(1, 3), text(2, 7), text(2, 7)) for number in range(2 * STEP_ROWS)]


TEXTS = _texts()


def _shifted(prompt, answer):
    return {"tokens": (prompt + answer)[:-1], "labels": [-100] * (len(prompt) - 1) + answer}


class TextsReader(accel.DatasetReader):
    def __init__(self, task):
        super().__init__()
        self.task = task

    def read(self, path):
        for prompt, answer, other in TEXTS:
            if self.task == "preference":
                sides = {"chosen": _shifted(prompt, answer), "rejected": _shifted(prompt, other)}
                yield {f"{side}_{key}": value for side, fields in sides.items() for key, value in fields.items()}
            elif self.task == "sequence_classification":
                yield {"tokens": prompt + answer, "labels": answer[0] % 3}
            else:
                yield _shifted(prompt, answer)


@dataclass(frozen=True)
class Job:
    """Two steps of five rows."""

    base: str
    """An architecture, or a built-in model's type."""
    model: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    backend: dict = field(default_factory=dict)
    validates: bool = False

    def build(self, bases, accelerator=None):
        torch.manual_seed(3)
        if self.base in ARCHITECTURES:
            section = {"type": "huggingface", "model_name": str(Path(bases, self.base)), "task": "causal_lm"}
            section["dropout"] = 0
        else:
            section = {"type": self.base, "hidden_size": 16, "num_layers": 2, "vocab_size": WORDS, "max_length": 32}
        return accel.Model.from_config(section | self.model, ddp_accelerator=accelerator)

    def make_trainer(self, bases, run, backend="torch", **settings):
        accelerator = accel.DdpAccelerator.from_config(backend)
        model = self.build(bases, accelerator)
        loading = accel.LoaderSettings(global_batch_size=STEP_ROWS, batch_size=3)
        loaders = [accel.DataLoader(TextsReader(model.task), __file__, loading) for _ in range(2)]
        section = {"optimizer": {"type": "sgd", "lr": RATE}, "num_epochs": 1, "enable_default_callbacks": False}
        return accel.GradientDescentTrainer(
            model,
            loaders[0],
            run,
            accel.TrainerSettings.from_config(section | self.trainer | settings),
            ddp_accelerator=accelerator,
            validation_data_loader=loaders[1] if self.validates else None,
        )

    def train(self, bases, run, backend="torch", **settings):
        """Collective."""
        trainer = self.make_trainer(bases, run, backend, **settings)
        metrics = trainer.train()
        Ranks().barrier()
        steps = [json.loads(line) for line in (run / "steps.jsonl").read_text().splitlines()]
        return {
            "losses": [step["loss"] for step in steps],
            "norms": [step["grad_norm"] for step in steps],
            "weights": as_arrays(trainer.wrapped.full_state_dict()),
            "metrics": {name: value for name, value in metrics.items() if name in _METRICS},
        }


_METRICS = {"training_perplexity", "validation_perplexity", "validation_loss", "validation_accuracy"}


def plain_loop(name, bases):
    """transformers alone, a row at a time."""
    model = architecture(name).load(Path(bases, name))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    losses = []
    norms = []
    for start in range(0, len(TEXTS), STEP_ROWS):
        rows = [_shifted(prompt, answer) for prompt, answer, _ in TEXTS[start : start + STEP_ROWS]]
        logits = torch.cat([model(torch.tensor([row["tokens"]])).logits[0] for row in rows])
        loss = F.cross_entropy(logits, torch.tensor([label for row in rows for label in row["labels"]]))
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item())
        optimizer.step()
    weights = as_arrays({f"pretrained.{key}": value for key, value in model.state_dict().items()})
    return {"losses": losses, "norms": norms, "weights": weights}


def each(cases):
    """On a rank: the result of each function, or the traceback of one that fails on all ranks alike."""
    results = {}
    for name, case in cases.items():
        try:
            results[name] = case()
        except Exception:
            results[name] = traceback.format_exc()
    return results


def assert_alike(got, wanted, tolerance=1e-5):
    assert not isinstance(got, str), got
    torch.testing.assert_close({key: got[key] for key in wanted}, wanted, atol=tolerance, rtol=tolerance)


def as_arrays(state):
    """A tensor can't outlive the rank that returns it."""
    return {name: tensor.float().numpy() for name, tensor in state.items()}
