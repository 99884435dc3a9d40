"""Checks of a backend under the trainer."""

from typing import Any

import torch

from accel.checkpoint.sources import open_saved
from accel.common.ranks import Ranks
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.testing.bench import ADAM, SGD, Bench, check
from accel.testing.task import Reference, build_model, make_rows
from accel.training.callbacks.base import TrainerCallback, TrainerView


@check
def uneven_data(bench: Bench) -> None:
    """Rows that don't divide among the ranks, a last step of one row, and a stream train as usual."""
    rows = make_rows(8)
    for run, loader in ("indexed", {}), ("streamed", {"streaming": True}):
        trainer = bench.trainer(rows, loader={"global_batch_size": 7, **loader}, run=run, num_epochs=2)
        trainer.train()
        bench.expect_trained_as(trainer, Reference().train(rows, 7, epochs=2), run)


@check
def weighted_accumulation(bench: Bench) -> None:
    """Microbatches of 3 and 300 tokens give the gradient of one big batch, clipped by its norm."""
    rows = make_rows(0, lengths=[3, 300, 4, 3, 40, 3, 5, 300, 3, 7])
    trainer = bench.trainer(rows, loader={"global_batch_size": 10, "batch_size": 1}, grad_norm=0.2, num_epochs=2)
    trainer.train()
    bench.expect_trained_as(trainer, Reference(max_norm=0.2).train(rows, 10, epochs=2))


@check
def no_targets(bench: Bench) -> None:
    """A microbatch without targets adds nothing, and a step without any updates nothing."""
    rows = make_rows(15)
    for index in (0, 1, 2, 3, 5, 6, 7, 8, 9, 14):
        rows[index]["labels"] = [-100] * len(rows[index]["labels"])
    trainer = bench.trainer(rows, validation=rows)
    metrics = trainer.train()
    reference = Reference().train(rows, 5)
    bench.expect_trained_as(trainer, reference)
    bench.expect_close("validation loss", metrics["validation_loss"], reference.metrics(rows)["loss"])
    bench.expect_close("rows counted", [metrics["training_rows"], metrics["validation_rows"]], [15, 15])


@check
def validation_metrics(bench: Bench) -> None:
    """Each validation example is counted once, and F1 comes from summed counts."""
    rows = make_rows(5)
    validation = make_rows(7, seed=1)
    metrics = bench.trainer(rows, validation).train()
    wanted = Reference().train(rows, 5).metrics(validation)
    bench.expect_close("validation", {name: metrics[f"validation_{name}"] for name in wanted}, wanted)


@check
def groups_and_freezing(bench: Bench) -> None:
    """Parameter groups, frozen parameters and the rate's schedule are those of one process."""
    rows = make_rows(15)
    frozen = [r"blocks\.0\.", r"blocks\.1\.up\.weight"]
    undecayed = ["bias", "norm"]
    optimizer = SGD | {"parameter_groups": [[undecayed, {"weight_decay": 0}]]}
    schedule = {"type": "constant_with_warmup", "num_warmup_steps": 4}
    trainer = bench.trainer(rows, optimizer=optimizer, no_grad=frozen, learning_rate_scheduler=schedule)
    trainer.train()
    reference = Reference(frozen=frozen, undecayed=undecayed)
    rates = [0.05, 0.1, 0.15]
    for step, rate in enumerate(rates):
        reference.step(rows[5 * step :][:5], rate)
    bench.expect_trained_as(trainer, reference)
    bench.expect_close("rate of step", bench.logged("lr"), rates)


@check
def activation_checkpointing(bench: Bench) -> None:
    """Computing activations again changes nothing."""
    rows = make_rows(10)
    trainer = bench.trainer(rows, activation_checkpointing=True)
    trainer.train()
    bench.expect_trained_as(trainer, Reference().train(rows, 5))


class _StopOnLastRank(TrainerCallback):
    def on_batch(self, trainer: TrainerView, *args: Any, **kwargs: Any) -> None:
        if trainer.progress.step == 2 and trainer.ranks.rank == trainer.ranks.size - 1:
            trainer.request_stop()


@check
def stopping(bench: Bench) -> None:
    """When a callback on one rank asks to stop, or patience runs out, all stop at the same step."""
    asked = bench.trainer(make_rows(20), callbacks=[_StopOnLastRank()])
    settings: dict[str, Any] = {"run": "patient", "num_epochs": 9, "patience": 2, "validation_metric": "+rows"}
    patient = bench.trainer(make_rows(5), make_rows(3), **settings)
    for trainer, steps in (asked, 2), (patient, 3):
        trainer.train()
        bench.expect(trainer.progress.step == steps, f"a rank stopped at step {trainer.progress.step}, not {steps}")


@check
def buffers(bench: Bench) -> None:
    """Running statistics are updated, saved, and the same on all ranks in validation."""
    validation = make_rows(7, seed=1)
    metrics = bench.trainer(make_rows(10), validation, model={"batch_norm": True}).train()
    reference = Reference()
    reference.model = build_model(batch_norm=True).eval()
    state = open_saved([bench.folder / "run" / "best.safetensors"]).weights.state_dict()
    reference.model.load_state_dict(state)
    bench.expect(
        all(state[f"blocks.{i}.norm.num_batches_tracked"] > 0 for i in range(3)),
        "the saved statistics are the initial ones",
    )
    bench.expect_close("validation loss", metrics["validation_loss"], reference.metrics(validation)["loss"])


@check
def exact_resume(bench: Bench) -> None:
    """A run stopped in mid-epoch, with shuffling, dropout and Adam, ends with the very same bits."""
    bench.expect_exact_resume(make_rows(17), stop_after=3, num_epochs=2)


@check
def portable_checkpoints(bench: Bench) -> None:
    """A checkpoint, optimizer included, holds what one process would have, and loads into a plain model."""
    rows = make_rows(10)
    bench.trainer(rows, optimizer={"type": "adamw", **ADAM}, checkpointer={"asynchronous": True}).train()
    Ranks().barrier()
    reference = Reference(ADAM, adam=True).train(rows, 5)
    saved = open_saved([bench.folder / "run"])
    plain = DdpWrappedModel(build_model(seed=1))
    optimizer = torch.optim.AdamW([{"params": plain.model.parameters()}])
    assert saved.checkpoint is not None
    plain.load_checkpoint_state(saved.checkpoint, optimizer)
    bench.expect_close("weights", plain.state_dict(), reference.model.state_dict())
    wanted = {name: reference.optimizer.state[parameter] for name, parameter in reference.model.named_parameters()}
    bench.expect_close(
        "optimizer state", {name: optimizer.state[p] for name, p in plain.model.named_parameters()}, wanted
    )


@check
def mixed_precision(bench: Bench) -> None:
    """Under autocast the loss stays near float32's, and what is saved after validation is float32."""
    rows = make_rows(10)
    reference = Reference().train(rows, 5)
    for dtype in ("bfloat16", "float16"):
        bench.trainer(rows, rows[:3], run=dtype, use_amp=True, amp_dtype=dtype).train()
        bench.expect_close(f"{dtype} loss of step", bench.logged("loss", dtype), reference.losses, tolerance=0.03)
        weights = open_saved([bench.folder / dtype]).weights.read("blocks.1.up.weight")
        is_full = weights.dtype == torch.float32 and (weights != weights.to(getattr(torch, dtype)).float()).any()
        bench.expect(is_full, f"the weights saved under {dtype} have lost their precision")
