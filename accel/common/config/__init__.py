"""From a JSON or Jsonnet config to the objects that it names."""
