"""From files to records: named fields, each record with its place in its file."""
