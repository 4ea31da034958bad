"""A seeded simulation of a whole cluster: the real code, on an operating system that is not."""
