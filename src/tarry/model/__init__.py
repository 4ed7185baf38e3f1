"""Plain data that every layer shares: events, commands, ids, limits and times."""
