"""`accel predict`: a model's predictions for a data file, as JSON Lines."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn, TimeRemainingColumn

from accel.common.config.loading import Overrides
from accel.common.config.registrable import import_plugins
from accel.common.data_warnings import counted
from accel.common.errors import ConfigurationError
from accel.common.logs import progress_bar
from accel.common.ranks import Ranks
from accel.common.storage import outputs
from accel.common.storage.files import to_json, writing_to
from accel.data.cached_reader import files_for
from accel.data.queries import Answerer, Queries, answer_all
from accel.data.reader import Prompt
from accel.data.sources.corpus import Corpus
from accel.decoding.decoder import check_new_tokens
from accel.decoding.sampling import Sampling
from accel.models.huggingface.model import HuggingfaceModel
from accel.run.answers import ForwardAnswerer, as_json
from accel.run.config import ConfigSource
from accel.run.trained import Backend, TrainedModel, TrainedRun, leave_if_signalled
from accel.training.generation import (
    ANSWERS_AT_ONCE,
    DEFAULT_NEW_TOKENS,
    TextGenerator,
    new_token_limit,
    read_queries,
)
from accel.training.settings import numerics

logger = logging.getLogger(__name__)

_MOST_SAMPLES = 4096


@dataclass(frozen=True)
class _Request:
    data_path: str
    output: Path
    max_new_tokens: int
    batch_size: int | None
    sampling: Sampling
    samples: int
    sampling_flags: list[str]
    """Those that were given."""


def predict(
    serialization_dir: ConfigSource,
    data_path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    overrides: Overrides = None,
    *,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    samples: int = 1,
    seed: int | None = None,
    batch_size: int | None = None,
    num_processes: int | None = None,
    device: str = "auto",
    accelerator: Backend = None,
    include_package: Sequence[str] = (),
) -> int:
    """The `predict` command as a function: writes a line for each record, or each sample, and returns how many.

    In place of a run's folder it takes a checkpoint's, or a config, whose model predicts before any training.
    Text is generated greedily, unless `temperature` is above 0; unset, that is 1 with `top_p`, `top_k` or several
    `samples`. `seed` is by default the config's `random_seed`.
    `accelerator` is a backend's name or section. Unset, the processes shard the model if a whole copy doesn't fit.
    """
    check_new_tokens(max_new_tokens)
    if batch_size is not None and batch_size < 1:
        raise ConfigurationError(f"batch_size must be above 0, not {batch_size}.")
    if not isinstance(samples, int) or not 1 <= samples <= _MOST_SAMPLES:
        raise ConfigurationError(f"samples must be a whole number from 1 to {_MOST_SAMPLES:,}, not {samples!r}.")
    choices = {"--temperature": temperature, "--top-p": top_p, "--top-k": top_k, "--samples": samples > 1 or None}
    flags = [flag for flag, value in choices.items() if value is not None]
    temperature = float(bool(flags)) if temperature is None else temperature
    sampling = Sampling(temperature, top_p, top_k, seed or 0)

    import_plugins(include_package)
    data = os.fspath(data_path)
    target = outputs.claim(output, outputs.PREDICTIONS, Corpus.inputs_of(data))
    run = TrainedRun.open(serialization_dir, overrides, device, num_processes, accelerator).without_teacher()
    if seed is None:
        sampling = replace(sampling, seed=run.config.parse().random_seed)
    else:
        flags.append("--seed")
    request = _Request(data, target, max_new_tokens, batch_size, sampling, samples, flags)
    return run.on_each_process(partial(_predict, request))


def _predict(request: _Request, trained: TrainedModel) -> int:
    reader = trained.reader
    queries = read_queries(reader, files_for(reader, request.data_path), trained.model, request.max_new_tokens)
    generates = isinstance(next(iter(queries)), Prompt)
    if request.sampling_flags and not generates:
        raise ConfigurationError(
            f"{request.sampling_flags[0]} needs a model that writes text, and the reader "
            f"'{reader.registered_name()}' gives no prompts. Leave it out."
        )
    # Only a loss needs the reference, which is as large as the model. But initial weights are read into it too.
    has_initial_weights = not trained.run.folder and trained.experiment.trainer.initial_weights
    if isinstance(trained.model, HuggingfaceModel) and not has_initial_weights:
        trained.model.reference = None
    forward = ForwardAnswerer(trained, queries, request.batch_size)
    trained.load_weights(forward.example() if trained.backend else None)
    answerer = _generator(request, trained) if generates else forward

    with numerics(trained.experiment.trainer, trained.wrapped.device):
        lines = _lines(queries, answerer)
        if Ranks().rank == 0:
            _write(request.output, lines)
        else:
            for _ in lines:
                pass
    Ranks().barrier()  # no rank returns before the file is there
    count = queries.count * request.samples
    logger.info("Wrote %s to %s.", counted(count, "prediction"), request.output)
    return count


def _generator(request: _Request, trained: TrainedModel) -> TextGenerator:
    return TextGenerator(
        trained.wrapped,
        trained.reader,
        new_token_limit(request.max_new_tokens, trained.reader),
        request.sampling,
        request.samples,
        request.batch_size or ANSWERS_AT_ONCE,
        keep_sharded=trained.backend is not None,
    )


def _lines(queries: Queries, answerer: Answerer) -> Iterator[dict[str, Any]]:
    """Collective. Yield the same lines on every rank."""
    bar = progress_bar(MofNCompleteColumn(), TimeRemainingColumn())
    bar.disable = bar.disable or Ranks().rank > 0
    task = bar.add_task("Predicting", total=queries.count)

    def after_round(count: int) -> None:
        leave_if_signalled()
        bar.advance(task, count)

    with bar:
        for record in answer_all(iter(queries), answerer, after_round):
            start = {"record": record.number} | ({} if record.query.id is None else {"id": _plain_id(record.query.id)})
            yield from (start | answer for answer in record.answers)


def _plain_id(value: Any) -> Any:
    """Return an id as JSON. Parquet has further types, such as bytes and UUIDs."""
    with suppress(ConfigurationError):
        return as_json(value)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _write(output: Path, answers: Iterable[dict[str, Any]]) -> None:
    """Write through an anonymous temporary file, so that a killed job leaves nothing behind."""
    with writing_to(output):
        lines = tempfile.TemporaryFile(dir=output.parent)  # noqa: SIM115
    with lines:
        for answer in answers:
            lines.write(to_json(answer).encode() + b"\n")
        lines.seek(0)
        # Hours may have passed, and a file that has been put there since is not ours to replace.
        if output.exists() and output.stat().st_size:
            outputs.make_way(output, outputs.PREDICTIONS)
        with outputs.hashed_output(output, outputs.PREDICTIONS) as file:
            shutil.copyfileobj(lines, file)
