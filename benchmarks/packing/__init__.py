"""Fine-tuning with `model.packing`, against TRL and against `packing: false`."""
