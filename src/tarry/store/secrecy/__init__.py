"""Encryption at rest. It lies between the rules and the database, so neither knows of it."""
