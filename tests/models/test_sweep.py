"""One step of plain gradient descent on each architecture, packed, against transformers used directly.

With a rate of 1, the change of the weights is the gradient, so the exported files show the gradient too.
"""

import json
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.falcon import modeling_falcon

import accel
from accel.checkpoint.consolidate import consolidate
from accel.checkpoint.sources import open_saved
from accel.data.batching.costs import Packing
from accel.data.collation import collate
from accel.data.loader import DataLoader
from accel.data.settings import LoaderSettings
from accel.training.settings import TrainerSettings
from accel.training.trainer import GradientDescentTrainer
from tests.models.architectures import ARCHITECTURES
from tests.support import SHARDED, logged, on_ranks, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# Without degrees, a backend that builds on another runs that one's code.
SWEPT = [name for name in SHARDED if name != "mesh"]  # without degrees, it is torch_fsdp
each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda entry: entry.name)

# Packing has all parts that mean something for the task, but for these.
OWN_ATTENTION = {"bloom", "mamba", "deberta-v2", "xlnet", "convbert", "mpnet"}
if not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"):  # newer releases of transformers have moved it over
    OWN_ATTENTION.add("falcon")
TWO_STACKS = {"t5", "mt5", "bart", "mbart", "marian", "m2m_100", "fsmt", "encoder-decoder"}
OWN_LOGITS = {"bart", "mbart", "marian", "fsmt"}


class Rows(accel.DatasetReader):
    def read(self, path):
        return map(json.loads, Path(path).read_text().splitlines())


def take_a_step(architecture, folder, run, accelerator):
    reader = Rows()
    model = accel.Model.by_name("huggingface")(
        str(folder / "model"), architecture.task, dropout=0, dataset_reader=reader, ddp_accelerator=accelerator
    )
    if accelerator.is_primary:
        model.save_files(folder / run)
    sizes = {"global_batch_size": 4, "batch_size": 1 if architecture.rows_interact else 4, "balance": False}
    loader = DataLoader(reader, folder / "rows.jsonl", LoaderSettings.from_config(sizes))
    settings = TrainerSettings.from_config(
        {
            "optimizer": {"type": "sgd", "lr": 1},
            "num_epochs": 1,
            "checkpointer": None,
            "enable_default_callbacks": False,
        }
    )
    GradientDescentTrainer(model, loader, folder / run, settings, ddp_accelerator=accelerator).train()
    assert replace(model.packed_parts, repeats_shapes=False) == exact_parts(architecture)


def exact_parts(architecture):
    joins_rows = architecture.model_type not in OWN_ATTENTION | TWO_STACKS
    predicts_tokens = architecture.task in ("causal_lm", "masked_lm", "seq2seq")
    return Packing(
        joins_rows=joins_rows,
        shares_prefixes=joins_rows and architecture.task == "causal_lm",
        chunks_head=predicts_tokens and architecture.model_type not in OWN_LOGITS,
    )


@dataclass
class EveryRun:
    root: Path
    runs: list

    def __call__(self, job):
        """The traceback of each run that failed, so that the others are still judged."""
        failures = {}
        for architecture, backend in self.runs:
            accelerator = accel.DdpAccelerator.from_config(backend, cuda_device=job.device)
            try:
                take_a_step(architecture, self.root / architecture.name, backend, accelerator)
            except Exception:
                failures[architecture.name, backend] = traceback.format_exc()
        return failures


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module")
def sharded_failures(request, root):
    """Trains, in one group of processes, what the selected tests will ask about."""
    selected = [item.callspec.params for item in request.session.items if getattr(item, "function", 0) is test_sharded]
    for params in selected:
        prepared(root, params["architecture"])
    runs = [(params["architecture"], params["backend"]) for params in selected]
    return on_ranks(EveryRun(root, runs), time_limit=1000)[0]


def prepared(root, architecture):
    """The architecture's folder: its `model`, its rows, and what transformers saves before and after the step."""
    folder = root / architecture.name
    if not (folder / "after").exists():
        architecture.save(folder / "model")
        write_rows(folder / "rows.jsonl", architecture.rows())
        model = architecture.load(folder / "model")
        loss = architecture.loss(model)
        loss.backward()
        (folder / "loss").write_text(repr(loss.item()))
        model.save_pretrained(folder / "before")
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.save_pretrained(folder / "after")
    return folder


def assert_as_transformers(architecture, folder, run):
    assert logged(folder / run, "loss") == pytest.approx([float((folder / "loss").read_text())], rel=1e-5)

    export = folder / f"{run}-export"
    consolidate(open_saved([folder / run / "best.safetensors"]), export)
    before, after, exported = (
        load_file(path / "model.safetensors") for path in (folder / "before", folder / "after", export)
    )
    assert exported.keys() == after.keys()
    # Sums in another order differ by a few roundings of their largest terms.
    largest_gradient = max((after[name] - before[name]).abs().max().item() for name in after)
    torch.testing.assert_close(exported, after, rtol=1e-6, atol=2e-5 * largest_gradient)

    reloaded, report = architecture.load(export, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(
        reloaded.state_dict(), architecture.load(folder / "after").state_dict(), rtol=1e-6, atol=2e-5 * largest_gradient
    )
    # With the same weights, any difference comes from the config.
    original = architecture.load(folder / "model")
    original.load_state_dict(reloaded.state_dict())
    if getattr(original.config, "output_router_logits", False):  # which an export turns off, so that it can generate
        assert not reloaded.config.output_router_logits
        original.config.output_router_logits = False
    assert architecture.loss(reloaded).item() == pytest.approx(architecture.loss(original).item(), rel=1e-5)


@each_architecture
def test_one_process(root, architecture):
    folder = prepared(root, architecture)
    take_a_step(architecture, folder, "alone", accel.DdpAccelerator.from_config("torch"))
    assert_as_transformers(architecture, folder, "alone")


@pytest.mark.parametrize(
    "architecture",
    [entry for entry in ARCHITECTURES if exact_parts(entry).shares_prefixes],
    ids=lambda entry: entry.name,
)
def test_shared_prefixes(root, architecture):
    model = accel.Model.by_name("huggingface")(
        str(prepared(root, architecture) / "model"), "causal_lm", 0, packing=True
    )
    rows = []
    for row, length in zip(architecture.rows(), (20, 20, 10, 0), strict=True):
        prefix = list(range(10, 10 + length))
        rows.append({"tokens": prefix + row["tokens"], "labels": [word + 1 for word in prefix] + row["labels"]})
    padded = collate(rows)
    packed = model.pack_microbatch(padded)
    assert len(packed["packed"]["joined"]["tokens"]["places"]) == sum(len(row["tokens"]) for row in rows) - 31

    gradients = []
    for batch in (padded, packed):
        model.zero_grad()
        model(**batch)["loss"].backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5 * gradients[0].abs().max())


@pytest.mark.parametrize("backend", SWEPT)
@each_architecture
def test_sharded(root, sharded_failures, architecture, backend):
    assert (architecture.name, backend) not in sharded_failures, sharded_failures[architecture.name, backend]
    assert_as_transformers(architecture, root / architecture.name, backend)
