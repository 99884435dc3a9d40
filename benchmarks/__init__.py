"""Benchmarks. Run each as `python -m benchmarks.NAME` from the repository's root, on an otherwise idle machine."""
