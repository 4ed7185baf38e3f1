"""The run actor. `cycle.py` is its logic as a table, and `actor.py` carries that out."""
