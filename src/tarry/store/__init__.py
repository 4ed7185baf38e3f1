"""The log, the claims and the inbox. `rules` decides; a backend loads, locks and writes."""
