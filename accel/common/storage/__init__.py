"""Finding, reading and writing files, without losing any."""
