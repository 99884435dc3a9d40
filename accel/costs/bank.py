"""The tuning bank: a folder with one JSON file for each tuned setting, calibrated link and kind of device."""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn
from torch.utils._pytree import tree_leaves

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.common.flops import Rates, default_rates
from accel.common.storage import outputs
from accel.common.storage.files import parse_record, read_json, write_json, writing_to
from accel.common.storage.paths import cache_root
from accel.costs.network import DEFAULT_LINK, Link, Network
from accel.costs.splits import Gradient

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class BankKey(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: str
    """The class, and a digest of its trainable parameters' names and shapes."""
    batch: list[list[int]]
    global_batch_size: int | None
    precision: str
    device: str
    world_size: int

    @property
    def path(self) -> Path:
        return bank_folder() / f"splits-{_digest(self.model_dump_json())}.json"


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION


class SplitsEntry(_Entry):
    key: BankKey
    split_indices: list[int]
    gradients: list[Gradient]
    link: Link
    forward_seconds: float

    def suits(self, order: Sequence[Gradient]) -> bool:
        """Return whether it was tuned for this gradient order, and its splits are increasing indices into it."""
        if [(each.name, each.nbytes) for each in self.gradients] != [(each.name, each.nbytes) for each in order]:
            return False
        in_range = [index for index in range(len(order)) if index in self.split_indices]
        return bool(in_range) and in_range == self.split_indices


class LinkEntry(_Entry):
    link: Link


class HardwareEntry(_Entry):
    rates: Rates
    half_precision_rates: Rates
    link: Link
    """Over all the ranks, as in a `LinkEntry`."""
    network: Network
    world_size: int


Entry = TypeVar("Entry", bound=_Entry)


def bank_folder() -> Path:
    return Path(os.environ.get("TUNE_BANK_PATH") or cache_root() / "bank").expanduser()


def bank_key(
    model: nn.Module,
    batch: dict[str, Any],
    global_batch_size: int | None,
    amp_dtype: torch.dtype | None,
    device: torch.device,
    world_size: int,
) -> BankKey:
    trainable = [(name, tuple(p.shape), str(p.dtype)) for name, p in model.named_parameters() if p.requires_grad]
    return BankKey(
        model=f"{type(model).__name__}-{_digest(repr(trainable))}",
        batch=[list(leaf.shape) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)],
        global_batch_size=global_batch_size,
        precision=str(amp_dtype or torch.float32).removeprefix("torch."),
        device=devices.device_name(device),
        world_size=world_size,
    )


def link_path(device: torch.device, world_size: int) -> Path:
    return bank_folder() / f"link-{device.type}-{world_size}.json"


def hardware_path(is_accelerator: bool) -> Path:
    """Return the entry's path. It names no device type, since a login node can't tell which a config means."""
    return bank_folder() / f"hardware-{'accelerator' if is_accelerator else 'host'}.json"


def store(path: Path, entry: _Entry) -> None:
    """Write the entry atomically, so that one of two concurrent writers wins."""
    with writing_to(path):
        outputs.make_way(path, outputs.BANK_ENTRY)
        write_json(path, entry.model_dump(mode="json"))


def read_entry(kind: type[Entry], path: Path) -> Entry | None:
    """Read an entry. Return `None` if it is missing, or, with a warning, if it is unusable."""
    if not os.path.exists(path):
        return None
    try:
        return parse_record(kind, read_json(path), path, "tuning bank entry", FORMAT_VERSION)
    except ConfigurationError as error:
        logger.warning("Ignoring a corrupt entry of the tuning bank. %s", error)
        return None


def read_splits(key: BankKey, order: Sequence[Gradient]) -> SplitsEntry | None:
    """Return the entry for `key`, if it was tuned for gradients that come in this order."""
    entry = read_entry(SplitsEntry, key.path)
    if entry is None:
        return None
    if entry.key == key and entry.suits(order):
        return entry
    logger.warning("Ignoring %s: it is stale, made for other gradients. Run `accel tune` again.", key.path)
    return None


def look_up(key: BankKey, order: Sequence[Gradient]) -> list[int] | None:
    entry = read_splits(key, order)
    if entry is None:
        return None
    logger.info("Gradient splits from %s: %s.", key.path, entry.split_indices)
    return entry.split_indices


def choose_link(
    device: torch.device, world_size: int, bandwidth: float | None = None, latency: float | None = None
) -> Link:
    """Return the link's speed: the user's values if given, else a calibration, else the default."""
    return _changed(_calibrated_link(device, world_size) or DEFAULT_LINK, bandwidth, latency)


def choose_rates(is_accelerator: bool, is_half_precision: bool) -> Rates:
    """Return the rates of a device that can't be measured here: a calibration, else the default."""
    if entry := read_entry(HardwareEntry, hardware_path(is_accelerator)):
        return entry.half_precision_rates if is_half_precision else entry.rates
    return default_rates(is_accelerator, is_half_precision)


def choose_network(
    device: torch.device,
    is_accelerator: bool,
    world_size: int,
    ranks_per_host: int,
    bandwidth: float | None = None,
    latency: float | None = None,
) -> Network:
    """Like `choose_link`, for the whole network. The user's values describe the job's slowest link."""
    is_only_host = world_size <= ranks_per_host
    is_given = bandwidth is not None or latency is not None
    entry = read_entry(HardwareEntry, hardware_path(is_accelerator))
    if is_accelerator and devices.is_host(device):  # a login node's own link says nothing
        link = _changed(entry.link if entry else DEFAULT_LINK, bandwidth, latency)
    else:
        link = choose_link(device, world_size, bandwidth, latency)

    network = Network.of_link(link, ranks_per_host, is_only_host, is_accelerator)
    if entry is None or (is_given and is_only_host):
        return network
    calibrated = {}
    if entry.network.ranks_per_host > 1:
        calibrated["within"] = entry.network.within
    if entry.world_size > entry.network.ranks_per_host and not is_given:
        calibrated["between"] = entry.network.between
    return network.model_copy(update=calibrated)


def _changed(link: Link, bandwidth: float | None, latency: float | None) -> Link:
    given = {key: value for key, value in (("bandwidth", bandwidth), ("latency", latency)) if value is not None}
    if not given:
        return link
    source = "as given" if len(given) == 2 else f"{', '.join(given)} as given, else {link.source}"
    return link.model_copy(update={**given, "source": source})


def _calibrated_link(device: torch.device, world_size: int) -> Link | None:
    """Return the calibration for this type of device whose number of ranks is nearest."""
    endings = [path.stem.rpartition("-")[2] for path in bank_folder().glob(f"link-{device.type}-*.json")]
    sizes = [int(ending) for ending in endings if ending.isdecimal() and int(ending)]
    for size in sorted(sizes, key=lambda size: max(size / world_size, world_size / size)):
        if entry := read_entry(LinkEntry, link_path(device, size)):
            return entry.link
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
