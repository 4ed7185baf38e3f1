"""A worker's background jobs, one to a file. The supervisor starts and restarts them."""
