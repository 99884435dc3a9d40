"""The checks of tasks of the `huggingface` model. They are among the checks where transformers is installed."""

import importlib.util
import random
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F

from accel.common.ranks import Ranks
from accel.data.batching.costs import SHORTEST_SHARED_PREFIX
from accel.data.collation import IGNORED_LABEL
from accel.data.tokenizers import loading
from accel.model import Model
from accel.models.huggingface.loading import quietly
from accel.testing.bench import Bench, Check, check
from accel.testing.task import SEED, SGD_OPTIONS, Row, expert_count, make_rows

WORDS = 32
_STEP_ROWS = 5
TASK_CHECKS: set[str] = set()


def task_check(function: Check) -> Check:
    """Add a check that builds a transformers model, if that library is installed."""
    TASK_CHECKS.add(function.__name__)

    @wraps(function)
    def run(bench: Bench) -> None:
        with quietly():
            function(bench)

    return check(run) if importlib.util.find_spec("transformers") else run


def save_tiny_model(bench: Bench, name: str = "model", width: int = 24, layers: int = 3, seed: int = 0) -> str:
    """Collective. Save a Llama, or a Mixtral where experts are divided, without a tokenizer. Return its folder."""
    folder = str(bench.folder / name)
    # Any number of ranks up to the job's may split the heads.
    heads = 2 * bench.job.world_size
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 4 * heads, "vocab_size": WORDS}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": 4}
    options = {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **sizes}
    if bench.job.rank == 0:
        with loading(name) as transformers:
            experts = expert_count.get()
            config = transformers.MixtralConfig if experts else transformers.LlamaConfig
            options |= {"num_local_experts": experts} if experts else {}
            options["hidden_size"] += -width % heads
            torch.manual_seed(seed)
            transformers.AutoModelForCausalLM.from_config(config(**options)).save_pretrained(folder)
    Ranks().barrier()
    return folder


def load_plain(folder: str, auto_class: str = "AutoModelForCausalLM", **options: Any) -> Any:
    with loading(folder) as transformers:
        return getattr(transformers, auto_class).from_pretrained(folder, **options)


def build_task_model(folder: str, task: str, **options: Any) -> Model:
    torch.manual_seed(SEED)
    model: Model = Model.from_config({"type": "huggingface", "model_name": folder, "task": task, **options})
    return model


def _expect_as_in_plain_loop(
    bench: Bench, model: Model, plain: Any, rows: Sequence[Row], losses_of: Callable[[Row], torch.Tensor]
) -> None:
    """Train `model` on the backend, and `plain` a row at a time on the mean of all that `losses_of` gives."""
    optimizer = torch.optim.SGD(plain.parameters(), **SGD_OPTIONS)
    losses, norms = [], []
    for start in range(0, len(rows), _STEP_ROWS):
        loss = torch.cat([losses_of(row) for row in rows[start : start + _STEP_ROWS]]).mean()
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(float(torch.nn.utils.clip_grad_norm_(plain.parameters(), torch.inf)))
        optimizer.step()

    trainer = bench.trainer(rows, model=model)
    trainer.train()
    bench.expect_close("loss of step", bench.logged("loss"), losses)
    bench.expect_close("gradient norm of step", bench.logged("grad_norm"), norms)
    weights = trainer.wrapped.full_state_dict()
    wanted = {f"pretrained.{name}": value for name, value in plain.state_dict().items()}
    bench.expect_close("weights", {name: weights[name] for name in wanted}, wanted)


@task_check
def reward_model(bench: Bench) -> None:
    """A reward model trains as in a plain loop, on pairs whose sides share a prompt."""
    draws = random.Random(0)
    rows = []
    for _ in range(_STEP_ROWS + 2):
        prompt = draws.choices(range(3, WORDS), k=SHORTEST_SHARED_PREFIX + draws.randrange(4))
        row: Row = {}
        for side in ("chosen", "rejected"):
            tokens = prompt + draws.choices(range(3, WORDS), k=draws.randint(2, 6))
            row |= {f"{side}_tokens": tokens, f"{side}_mask": [1] * len(tokens)}
        rows.append(row)

    folder = save_tiny_model(bench)
    model = build_task_model(folder, "reward")
    plain = load_plain(folder, "AutoModelForSequenceClassification", num_labels=1)
    plain.score.weight.data.copy_(model.get_parameter("pretrained.score.weight"))

    def losses_of(row: Row) -> torch.Tensor:
        chosen, rejected = (plain(torch.tensor([row[f"{side}_tokens"]])).logits[0] for side in ("chosen", "rejected"))
        return -F.logsigmoid(chosen - rejected)

    _expect_as_in_plain_loop(bench, model, plain, rows, losses_of)


@task_check
def distillation(bench: Bench) -> None:
    """A student learns from a wider, frozen teacher as in a plain loop."""
    rows = [row | {"labels": [IGNORED_LABEL, *row["labels"][1:]]} for row in make_rows(_STEP_ROWS + 2)]
    folders = save_tiny_model(bench, "student", layers=2), save_tiny_model(bench, "teacher", 48, 2, seed=1)
    model = build_task_model(folders[0], "distillation", teacher=folders[1], temperature=2)
    student, teacher = map(load_plain, folders)
    teacher.requires_grad_(False)

    def losses_of(row: Row) -> torch.Tensor:
        tokens = torch.tensor([row["tokens"]])
        ours, theirs = ((each(tokens).logits[0, 1:] / 2).log_softmax(-1) for each in (student, teacher))
        return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)

    _expect_as_in_plain_loop(bench, model, student, rows, losses_of)
