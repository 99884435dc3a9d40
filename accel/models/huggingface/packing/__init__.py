"""Sequence packing: no padding is computed, each shared prefix only once, and the head only at the targets."""
