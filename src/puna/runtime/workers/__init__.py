"""Worker processes, one per set of weights, and the supervisor that starts, evicts and restarts them."""
