"""The accelerator interface, and one module for each backend."""
