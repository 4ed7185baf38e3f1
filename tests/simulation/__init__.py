"""A seeded simulation of the real actors and store rules. See docs/simulation.md."""
