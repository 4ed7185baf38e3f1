"""Reads a workflow's code, before it first runs, for calls that would not replay alike."""
