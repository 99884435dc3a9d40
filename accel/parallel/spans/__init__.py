"""Packed (varlen) sequences, and attention over their segments, which are called spans here."""
