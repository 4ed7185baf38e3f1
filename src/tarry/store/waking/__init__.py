"""How a commit wakes those who wait for it, in this process and in others."""
