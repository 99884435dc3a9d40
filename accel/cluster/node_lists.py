"""Slurm's compact lists of hosts and of task counts."""

import itertools
import math
import re

from accel.common.errors import ConfigurationError

MAX_HOSTS = 1 << 20

_ENTRY = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand_hosts(text: str) -> list[str]:
    """`gpu[08-10],login` gives gpu08, gpu09, gpu10 and login."""
    if _ENTRY.sub("", text).strip(", \t\r\n"):
        raise _refuse(text, "its brackets don't match")
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        parts = re.split(r"\[(.*?)\]", entry)  # text and ranges take turns
        choices = [_numbers(part, text) if index % 2 else [part] for index, part in enumerate(parts)]
        if len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise _refuse(text, f"it has more than {MAX_HOSTS:,} hosts")
        hosts += map("".join, itertools.product(*choices))
    return hosts


def expand_task_counts(text: str) -> list[int]:
    """`2(x3),1` gives 2, 2, 2 and 1."""
    counts: list[int] = []
    for entry in filter(None, text.split(",")):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,6})\))?", entry)
        if not match:
            raise ConfigurationError(f"'{text[:80]}' is not a list of Slurm task counts.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise _refuse(text, f"'{part[:40]}' is not a range")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise _refuse(text, f"it has more than {MAX_HOSTS:,} hosts")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _refuse(text: str, cause: str) -> ConfigurationError:
    return ConfigurationError(f"Can't read the Slurm node list '{text[:80]}': {cause}.")
