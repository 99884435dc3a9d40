"""The token cache: each data file is tokenised once, into rows that are memory-mapped.

A file's records are cut into chunks, called pieces. Any rank may tokenise a piece, and stores it under a hash of its
content. The pieces are then joined into the file's cache entry, which is keyed by the file's path, size and times. So a
start that finds the entry doesn't parse the file, and after an edit only the changed piece is tokenised again.
"""
