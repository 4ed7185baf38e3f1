"""The SQLite backend, for the processes of one machine."""
