"""`accel evaluate`: a finished run's best weights on other data, in one process."""

import itertools
import logging
import os
from contextlib import closing
from dataclasses import replace
from typing import Any

from accel.checkpoint.sources import open_saved
from accel.cluster.placement import choose_device
from accel.cluster.settings import ClusterSettings
from accel.common.config import Overrides
from accel.common.errors import ConfigurationError
from accel.experiment.config import Config
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.numerics import numerics
from accel.training.run_folder import RunFolder
from accel.training.steps import StepRunner, check_fields
from accel.training.tally import Tally
from accel.training.timing import Stopwatch

logger = logging.getLogger("accel.training.evaluation")


def evaluate(
    serialization_dir: str | os.PathLike[str], data_path: str, overrides: Overrides = None, device: str = "auto"
) -> dict[str, Any]:
    folder = RunFolder(serialization_dir)
    record = folder.read_record()
    config = Config.load(folder.config, overrides)
    if not folder.best.exists():
        raise ConfigurationError(
            f"{folder.path}: has no {folder.best.name} yet. Finish the run with `accel train --recover`."
        )
    # The backend that trained it need not be installed here.
    config.data.pop("distributed", None)
    experiment = config.parse()
    with config.naming_errors():
        reader = experiment.build_reader(record.reader_state or {})
        loader = experiment.evaluation_loader(reader, data_path, 1, record.global_batch_size)
        model = experiment.build_model(reader, DdpAccelerator())
    for batch in itertools.islice(loader.samples(), 1):
        check_fields(model, loader, batch)
    wrapped = DdpWrappedModel(model.to(choose_device(ClusterSettings(device=device))).eval())
    if experiment.trainer.use_amp:
        wrapped.options = replace(wrapped.options, amp_dtype=experiment.trainer.half_dtype)
    wrapped.load_weights(open_saved([folder.best]).weights)
    logger.info("Evaluating the weights in %s.", folder.best)
    runner = StepRunner(model, wrapped, {}, Stopwatch())
    tally = Tally()
    with numerics(experiment.trainer), closing(loader):
        for step in loader.steps():
            outcome = runner.evaluate(step)
            tally.add(outcome.loss, outcome.weight, outcome.counts)
    return tally.metrics(model)
