"""The event loop that a body runs on: first in, first out, with no clock and no I/O."""
