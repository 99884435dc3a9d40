"""A plugin for runs on the CUDA stand-in, which computes nothing: it turns off the checks that judge by values.

It also marks the end of each step in the stand-in's log.
"""

import ctypes
from contextlib import suppress

from accel.checkpoint.tensors import even_share
from accel.common.ranks import Ranks
from accel.parallel import context, split_check, wrapped_model
from accel.parallel.expert import split
from accel.parallel.pipeline import stage
from accel.training.step_loss import plan
from accel.training.step_loss.probe import Findings
from accel.training.trainer import GradientDescentTrainer

_record_step = GradientDescentTrainer._record_step
_compare_passes = split_check.compare_passes


def mark(text):
    ctypes.CDLL(None).stand_in_mark(text.encode())


def _record_and_mark(trainer, *arguments):
    _record_step(trainer, *arguments)
    mark(f"step {trainer.progress.step}")


def _run_and_agree(*arguments, **options):
    """The passes still run, with their collectives."""
    with suppress(ValueError):  # from the root of a sum of squares that was never computed
        _compare_passes(*arguments, **options)
    return split_check.Comparison(is_finite=True, is_loss_equal=True, errors={})


def _even_rows(counts, ranks, pairs):
    """The router's choices mean nothing, so each expert-parallel rank gets an equal share of every rank's rows."""
    counts.tolist()  # the host still waits
    theirs = Ranks().table([pairs])[:ranks, 0].tolist()
    sent = [even_share(pairs, rank, ranks).numel for rank in range(ranks)]
    return [sent, [even_share(int(total), Ranks().rank % ranks, ranks).numel for total in theirs]]


split.rows_by_rank = _even_rows
GradientDescentTrainer._record_step = _record_and_mark
stage.check_parts = lambda *unused: None
plan.probe_rows = lambda *unused: Findings()
wrapped_model.try_optimizer = lambda *unused: None
context.compare_passes = split_check.compare_passes = _run_and_agree
