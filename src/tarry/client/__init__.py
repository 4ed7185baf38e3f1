"""The public calls: thin, on top of the actors, the runtime and the store."""
