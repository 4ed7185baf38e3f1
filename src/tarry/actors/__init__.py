"""The two actors: one for each token in use, and one for each run in memory."""
