"""The party that compares, stages, publishes and deletes. It trusts no path that it is sent."""
