"""The moving parts of a worker: an actor for each run and each token, and the background jobs."""
