"""The model graph that every back end executes: ops, state specs, liveness analysis and partitioning by layer."""
