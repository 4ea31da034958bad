"""From a YAML file to a checked graph of tasks, and the user's modules that go with it."""
