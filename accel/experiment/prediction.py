"""What `auto` would choose for a cluster that need not be there."""

import torch

from accel.common import devices
from accel.costs import bank
from accel.costs.calibration import measure_rates
from accel.costs.capacity import free_memory
from accel.costs.pricing import Hardware
from accel.costs.rates import Rates
from accel.experiment.choosing import search_for
from accel.experiment.config import Config
from accel.experiment.rehearsal import Rehearsal
from accel.parallel.auto.accelerator import AutoAccelerator
from accel.parallel.auto.ranking import Ranking


def predict_ranking(
    config: Config, rehearsal: Rehearsal, bandwidth: float | None = None, latency: float | None = None
) -> Ranking | None:
    """`None` if the config names its backend."""
    target = rehearsal.target
    auto = rehearsal.experiment.build_accelerator(rehearsal.world_size, device=target.device)
    if not isinstance(auto, AutoAccelerator):
        return None

    rates = _rates(rehearsal)
    network = bank.choose_network(
        target.device, rates.is_accelerator, rehearsal.world_size, target.ranks_per_node, bandwidth, latency
    )
    limit = auto.memory_limit
    if limit is None and not target.missing:
        limit = free_memory(target.device, target.sharing_ranks)
    ranking = search_for(config, rehearsal, Hardware(rates, network), limit).ranking()
    if limit is not None:
        return ranking
    note = "The device's memory is unknown, so everything is taken to fit. Give it as memory_limit_gb."
    return ranking.model_copy(update={"notes": [*ranking.notes, note]})


def _rates(rehearsal: Rehearsal) -> Rates:
    target = rehearsal.target
    amp_dtype = rehearsal.options.amp_dtype
    if target.missing:
        return bank.choose_rates(is_accelerator=True, is_half_precision=amp_dtype is not None)

    # A rank has only its share of the node's cores.
    devices.activate(target.device)
    threads = torch.get_num_threads()
    torch.set_num_threads(devices.thread_share(target.ranks_per_node))
    try:
        return measure_rates(target.device, amp_dtype)
    finally:
        torch.set_num_threads(threads)
