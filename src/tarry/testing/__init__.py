"""Testing workflows: the real engine on a virtual clock, and replay of exported logs."""

from tarry.testing.environment import Environment
from tarry.testing.exports import replay

__all__ = ["Environment", "replay"]
