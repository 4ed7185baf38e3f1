"""An outbox: tables in an application's database, whose entries a worker delivers."""
