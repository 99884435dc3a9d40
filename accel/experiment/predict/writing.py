"""A run's predictions for a data file, as JSON Lines."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accel.common import outputs
from accel.common.config import Overrides
from accel.common.errors import ConfigurationError
from accel.common.files import to_json, writing_to
from accel.common.notices import counted
from accel.common.plugins import import_plugins
from accel.common.ranks import Ranks
from accel.data.sources.corpus import Corpus
from accel.experiment.predict.answers import Answer, Answerer
from accel.experiment.predict.records import read_queries
from accel.experiment.predict.sharing import answer_all, choose_batch_size
from accel.experiment.trained import TrainedModel, TrainedRun
from accel.training.generation import DEFAULT_NEW_TOKENS, check_new_tokens

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Request:
    data_path: str
    output: Path
    max_new_tokens: int
    batch_size: int | None


def predict(
    serialization_dir: str | os.PathLike[str],
    data_path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    overrides: Overrides = None,
    *,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    batch_size: int | None = None,
    num_processes: int | None = None,
    device: str = "auto",
    include_package: Sequence[str] = (),
) -> int:
    """The `predict` command as a function: writes a line for each record to `output`, and returns how many."""
    check_new_tokens(max_new_tokens)
    if batch_size is not None and batch_size < 1:
        raise ConfigurationError(f"batch_size must be above 0, not {batch_size}.")
    import_plugins(include_package)
    data = os.fspath(data_path)
    target = outputs.claim(output, outputs.PREDICTIONS, Corpus.inputs_of(data))
    run = TrainedRun.open(serialization_dir, overrides, device, num_processes)
    return run.on_each_process(partial(_predict, _Request(data, target, max_new_tokens, batch_size)))


def _predict(request: _Request, trained: TrainedModel) -> int:
    batch_size = choose_batch_size(trained, request.batch_size)
    answerer = Answerer(trained, trained.reader, batch_size, request.max_new_tokens)
    with read_queries(trained.reader, request.data_path, trained.model, request.max_new_tokens) as records:
        answers = answer_all(records, answerer, batch_size)
        if Ranks().rank == 0:
            _write(request.output, answers)
        else:
            for _ in answers:
                pass
    Ranks().barrier()  # no rank returns before the file is there
    logger.info("Wrote %s to %s.", counted(records.count, "prediction"), request.output)
    return records.count


def _write(output: Path, answers: Iterable[Answer]) -> None:
    """The lines gather in a file without a name, so that a job that is killed leaves nothing behind."""
    with writing_to(output):
        lines = tempfile.TemporaryFile(dir=output.parent)  # noqa: SIM115
    with lines:
        for answer in answers:
            lines.write(to_json(answer).encode() + b"\n")
        lines.seek(0)
        # Hours may have passed, and a file that has been put there since is not ours to replace.
        if output.exists() and output.stat().st_size:
            outputs.make_way(output, outputs.PREDICTIONS)
        with outputs.receipted_file(output, outputs.PREDICTIONS) as file:
            shutil.copyfileobj(lines, file)
