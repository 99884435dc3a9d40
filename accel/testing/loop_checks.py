"""Checks of a backend under a hand-written loop."""

import torch

from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.testing.bench import ADAM, Bench, check
from accel.testing.task import SEED, Reference, Row, build_model, make_rows, pad


def _rows(wrapped: DdpWrappedModel, seed: int) -> list[Row]:
    """Two rows for each replica, all of one length, so that the mean of the replicas' losses is the loss."""
    return make_rows(0, seed, lengths=[5 + seed] * 2 * wrapped.data_parallel_size)


def _loss(wrapped: DdpWrappedModel, rows: list[Row]) -> torch.Tensor:
    mine = rows[2 * wrapped.data_parallel_rank :][:2]
    loss: torch.Tensor = wrapped.model(**pad(mine, wrapped.device))["loss"]
    return loss


def _train(
    wrapped: DdpWrappedModel, optimizer: torch.optim.Optimizer, reference: Reference, seeds: range
) -> list[float]:
    norms = []
    for seed in seeds:
        rows = _rows(wrapped, seed)
        _loss(wrapped, rows).backward()
        norms.append(float(wrapped.clip_grad_norm_(min(reference.max_norm, 1e9))))
        optimizer.step()
        optimizer.zero_grad()
        reference.step(rows)
    return norms


def _sgd(wrapped: DdpWrappedModel, reference: Reference) -> torch.optim.Optimizer:
    return torch.optim.SGD(wrapped.model.parameters(), **reference.optimizer_options)


@check
def averaged_gradients(bench: Bench) -> None:
    """Gradients are averaged over the data-parallel ranks."""
    wrapped = bench.wrap()
    reference = Reference()
    _train(wrapped, _sgd(wrapped, reference), reference, range(3))
    bench.expect_close("weights", wrapped.full_state_dict(), reference.model.state_dict())


@check
def global_norm(bench: Bench) -> None:
    """Clipping uses the whole model's norm, with a tied weight counted once."""
    wrapped = bench.wrap()
    reference = Reference(max_norm=0.1)
    norms = _train(wrapped, _sgd(wrapped, reference), reference, range(2))
    bench.expect_close("norm", norms, reference.norms)
    bench.expect_same_on_all_ranks("the norm", norms)
    bench.expect_close("weights", wrapped.full_state_dict(), reference.model.state_dict())


@check
def tied_weights(bench: Bench) -> None:
    """Tied weights get one gradient, stay tied, and are saved once."""
    wrapped = bench.wrap()
    reference = Reference()
    _train(wrapped, _sgd(wrapped, reference), reference, range(2))
    tied = reference.model.get_parameter("embed.weight")
    state = wrapped.full_state_dict()
    for name in ("embed.weight", "head.weight"):
        bench.expect_close(name, state.get(name), tied)
    pieces = [
        piece for piece in wrapped.checkpoint_state().pieces if piece.name.endswith(("embed.weight", "head.weight"))
    ]
    saved = Ranks().sum([sum(piece.region.numel for piece in pieces)])[0]
    bench.expect(saved == tied.numel(), "a checkpoint would not hold the tied weight exactly once")


@check
def first_ranks_weights(bench: Bench) -> None:
    """Ranks that build the model from different seeds all get rank 0's."""
    wrapped = bench.wrap(seed=SEED + bench.job.rank)
    reference = Reference()
    _train(wrapped, _sgd(wrapped, reference), reference, range(1))
    bench.expect_close("weights", wrapped.full_state_dict(), reference.model.state_dict())


@check
def accumulation(bench: Bench) -> None:
    """Backward passes add up, with or without `no_sync`, and `allreduce_grads` finishes what that delayed."""
    wrapped = bench.wrap()
    reference = Reference()
    optimizer = _sgd(wrapped, reference)
    for delays in [(True, False), (False, False), (True, True), (False, True)]:
        batches = [make_rows(0, seed, lengths=[6] * 2 * wrapped.data_parallel_size) for seed in range(2)]
        for rows, is_delayed in zip(batches, delays, strict=True):
            with wrapped.no_sync() if is_delayed else torch.enable_grad():
                (_loss(wrapped, rows) / 2).backward()
        wrapped.allreduce_grads()
        optimizer.step()
        optimizer.zero_grad()
        reference.step(batches[0] + batches[1])
        bench.expect_close(f"weights after {delays}", wrapped.full_state_dict(), reference.model.state_dict())


@check
def overflow(bench: Bench) -> None:
    """An overflow on one rank skips the step on all, and all keep the same scale."""
    wrapped = bench.wrap()
    reference = Reference()
    optimizer = _sgd(wrapped, reference)
    scaler = wrapped.init_grad_scaler()
    rows = _rows(wrapped, 1)
    scale = scaler.get_scale()
    for overflows in (True, False):
        scaler.scale(_loss(wrapped, rows)).backward()
        if overflows and bench.job.rank == bench.job.world_size - 1:
            max(wrapped.local_gradients(), key=torch.numel).fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    reference.step(rows)
    bench.expect(scaler.get_scale() == scale / 2, f"the scale went from {scale} to {scaler.get_scale()}")
    bench.expect_close("weights", wrapped.full_state_dict(), reference.model.state_dict())


@check
def local_state_dict(bench: Bench) -> None:
    """`state_dict()` returns when one rank alone calls it, and saved shards consolidate in any order."""
    wrapped = bench.wrap()
    reference = Reference()
    _train(wrapped, _sgd(wrapped, reference), reference, range(1))
    files = [bench.folder / f"shard-{rank}.pt" for rank in range(bench.job.world_size)]
    for rank, file in enumerate(files):
        if rank == bench.job.rank:
            torch.save(wrapped.state_dict(), file)
        Ranks().barrier()
    joined = type(wrapped).consolidate_sharded_state(files[::-1] if wrapped.is_sharded else files[:1])
    bench.expect_close("consolidated weights", joined, reference.model.state_dict())
    other = bench.wrap(seed=1)
    bench.expect(not any(other.load_state_dict(torch.load(files[bench.job.rank]))), "a rank's own state has odd keys")
    bench.expect_close("weights loaded from a shard", other.full_state_dict(), reference.model.state_dict())


@check
def loading(bench: Bench) -> None:
    """A full state dict loads, under wrappers' names too, and odd keys are the whole model's."""
    wrapped = bench.wrap(seed=1)
    reference = Reference()
    with torch.no_grad():  # weights that this gathers must not outlive the load
        _loss(wrapped, _rows(wrapped, 0))
    wrapped.load_state_dict({f"module._orig_mod.{name}": value for name, value in reference.model.state_dict().items()})
    _train(wrapped, _sgd(wrapped, reference), reference, range(1))
    bench.expect_close("weights", wrapped.full_state_dict(), reference.model.state_dict())
    odd = {name: value for name, value in reference.model.state_dict().items() if name != "blocks.2.up.bias"}
    odd["stray"] = torch.zeros(1)
    keys = wrapped.load_state_dict(odd, strict=False)
    bench.expect((keys.missing_keys, keys.unexpected_keys) == (["blocks.2.up.bias"], ["stray"]), f"it reports {keys}")
    try:
        wrapped.load_state_dict(odd)
        bench.expect(False, "a strict load accepts odd keys")
    except RuntimeError as error:
        bench.expect(
            "blocks.2.up.bias" in str(error) and "stray" in str(error), "a strict load doesn't name the odd keys"
        )


@check
def optimizer_state(bench: Bench) -> None:
    """The full optimizer state is one process's, by parameter name, and loads again."""

    def adam(wrapped: DdpWrappedModel) -> torch.optim.Optimizer:
        return wrapped.build_optimizer(lambda named: torch.optim.AdamW([{"params": [p for _, p in named]}], **ADAM))

    wrapped = bench.wrap()
    reference = Reference(ADAM, adam=True)
    optimizer = adam(wrapped)
    _train(wrapped, optimizer, reference, range(2))
    state = wrapped.full_optimizer_state_dict(optimizer)
    wanted = {name: reference.optimizer.state[parameter] for name, parameter in reference.model.named_parameters()}
    bench.expect_close("optimizer state", state["state"], wanted)
    other = bench.wrap(seed=1)
    other.load_state_dict(wrapped.full_state_dict())
    optimizer = adam(other)
    other.load_full_optimizer_state_dict(optimizer, state)
    _train(other, optimizer, reference, range(2, 3))
    bench.expect_close("weights", other.full_state_dict(), reference.model.state_dict())


@check
def late_initialisation(bench: Bench) -> None:
    """Initialising after `wrap_module` gives one process's weights or an error, never other weights."""

    def initialise(module: torch.nn.Module) -> None:
        if isinstance(module, torch.nn.Linear):
            torch.nn.init.normal_(module.weight)
            module.bias.data.zero_()

    wanted = build_model().apply(initialise).state_dict()
    accelerator = bench.accelerator(example_batch=pad(make_rows(4)))
    model = build_model(accelerator)
    refusal = ""
    try:
        model.apply(initialise)
    except ConfigurationError as error:
        refusal = str(error)
    bench.expect_same_on_all_ranks("the refusal", refusal)
    if refusal:
        bench.expect("wrap_module" in refusal, f"the refusal doesn't name wrap_module: {refusal}")
    else:
        bench.expect_close("weights", accelerator.wrap_model(model)[1].full_state_dict(), wanted)
