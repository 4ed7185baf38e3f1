"""The PostgreSQL backend, for many machines. It needs the extra `postgres`."""
