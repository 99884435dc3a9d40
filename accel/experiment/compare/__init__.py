"""`accel compare`. It reads only JSON files, and imports no torch."""
