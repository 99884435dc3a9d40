"""The `pipeline` backend: a model captured as a graph, cut into stages by a plan, and run."""
