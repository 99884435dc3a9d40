"""Expert parallelism, and the load on the experts of a mixture."""
