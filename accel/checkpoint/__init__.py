"""The checkpoint format, the formats of other libraries, and consolidation. Needs no process group."""
