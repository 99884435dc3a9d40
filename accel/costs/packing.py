"""What a model leaves out of a padded microbatch. The loader deals by it, and the cost model prices by it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Packing:
    """The parts of packing that are in force. With none, a microbatch is computed as it is padded."""

    joins_rows: bool = False
    """Rows are laid end to end, so padding is never computed."""

    shares_prefixes: bool = False
    """Rows of a microbatch that begin alike compute that beginning once."""

    chunks_head: bool = False
    """The head runs only at targets, and in chunks, so the logits never exist whole."""
