from tests import surface
from tests.support import ROOT


def test_all_that_was_released_is_still_there():
    released = (ROOT / "tests" / "fixtures" / "surface.txt").read_text().splitlines()
    today = set(surface.lines())
    assert len(released) > 1000
    assert [line for line in released if line not in today] == []
