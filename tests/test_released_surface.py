from tests import surface
from tests.support import ROOT


def corrected(line):
    """A backend that is given no device takes the job's. With -1, a loop under a GPU job trained on the CPU."""
    is_device = line.startswith("argument ") and "Accelerator.__init__ cuda_device," in line
    return line.replace("default -1", "default None") if is_device else line


def test_all_that_was_released_is_still_there():
    released = (ROOT / "tests" / "fixtures" / "surface.txt").read_text().splitlines()
    today = set(surface.lines())
    assert len(released) > 1000
    assert [line for line in released if corrected(line) not in today] == []
