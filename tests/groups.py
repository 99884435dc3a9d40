"""Many cases to one spawned group of ranks, each of which passes or fails as a test of its own.

    on_two = RankGroup(2)

    @on_two.test
    def test_something(job): ...

    @on_two.tests({"a name": {"an_argument": 1}, ...})
    def test_several(job, an_argument): ...

A case runs on every rank, and asserts there. The first test to need the group runs all selected cases.
"""

import functools
import inspect
import json
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

from accel import TrainingError
from accel.common.ranks import Ranks
from tests.support import on_ranks

_SECONDS_A_CASE = 120
_cases = {}
"""By module and name. A worker fills it by importing the module."""


class RankGroup:
    def __init__(self, count, **settings):
        self.count = count
        self.settings = {"timeout": 60, **settings}
        self.faults = {}

    def test(self, function):
        return self.tests({"": {}})(function)

    def tests(self, arguments_by_name):
        def decorate(function):
            keys = {name: (function.__module__, f"{function.__name__}[{name}]") for name in arguments_by_name}
            _cases.update({keys[name]: functools.partial(function, **its) for name, its in arguments_by_name.items()})

            def run(request, case):
                if case not in self.faults:
                    self._run(_selected(request.session, self))
                if self.faults[case]:
                    pytest.fail(self.faults[case], pytrace=False)

            run.__name__ = function.__name__
            run.rank_group = self
            with_time = pytest.mark.timeout(900)(run)
            return pytest.mark.parametrize("case", keys.values(), ids=[name or "all" for name in keys])(with_time)

        return decorate

    def _run(self, keys):
        """A case that fails may leave the ranks out of step, so it ends the group, and the rest get a new one."""
        with tempfile.TemporaryDirectory() as folder:
            while waiting := [key for key in keys if key not in self.faults]:
                done = Path(folder, "done.json")
                done.write_text("0")
                try:
                    run = functools.partial(_run_cases, waiting, done)
                    on_ranks(run, self.count, time_limit=_SECONDS_A_CASE * len(waiting), **self.settings)
                    self.faults |= dict.fromkeys(waiting)
                except TrainingError as error:
                    count = min(json.loads(done.read_text()), len(waiting) - 1)
                    reports = [path.read_text() for path in sorted(Path(folder).glob("*.txt"))]
                    self.faults |= dict.fromkeys(waiting[:count]) | {
                        waiting[count]: "\n".join([*reports[:1], str(error)])
                    }
                    for path in Path(folder).glob("*.txt"):
                        path.unlink()


def _selected(session, group):
    items = [item for item in session.items if getattr(item.function, "rank_group", None) is group]
    return [item.callspec.params["case"] for item in items if not item.get_closest_marker("skip")]


def _run_cases(keys, done, job):
    for count, key in enumerate(keys, 1):
        __import__(key[0])
        case = _cases[key]
        folder = Path(Ranks().broadcast(tempfile.mkdtemp(dir=done.parent)))
        torch.manual_seed(0)
        try:
            case(job, **{"folder": folder} if "folder" in inspect.signature(case).parameters else {})
        except BaseException as error:  # pytest's own failures are no `Exception`
            done.with_name(f"{job.rank}.txt").write_text(traceback.format_exc())
            raise RuntimeError(key[1]) from error
        Ranks().barrier()
        if job.rank == 0:
            done.write_text(str(count))
        Ranks().barrier()
