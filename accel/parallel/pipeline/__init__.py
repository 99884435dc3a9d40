"""Pipeline parallelism. A stage is some of the model's own modules, and every stage calls the model's own `forward`."""
