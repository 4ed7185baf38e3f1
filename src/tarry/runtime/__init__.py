"""What a workflow sees, and its deterministic replay. Nothing here does I/O."""
