"""What every other package builds on: configs, the registry, errors, files and devices."""
