"""Tokenising each file once, into rows that are mapped into memory.

A file's records are cut into pieces, which are tokenised one by one, by whichever rank, and stored under a digest of
their content. The pieces are then joined into the file's entry, which is named after the file's path, size and times.
So a start that finds the entry reads nothing of the file, and after a correction only the changed piece is made again.
"""
