"""Whole-number arithmetic that Python has no name for."""


def ceil_div(total: int, size: int) -> int:
    """How many parts of `size` it takes to hold `total`."""
    return -(-total // size)
