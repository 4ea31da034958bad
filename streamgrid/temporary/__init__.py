"""What a command starts for as long as it runs: a worker in a cluster, or a cluster of its own."""
