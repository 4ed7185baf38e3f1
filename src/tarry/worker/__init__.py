"""What a worker adds to a client: a lease, runs in memory, steps, and background jobs."""
