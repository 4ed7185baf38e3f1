"""The outbox's tables. Applications write to them, so their columns never change."""

from tarry.store.sql import Dialect

CHANNEL = "tarry_outbox"
NAMES = ("outbox", "outbox_store", "once")
_TABLES = [
    """CREATE TABLE IF NOT EXISTS tarry.outbox (
    id {serial},
    uid TEXT NOT NULL DEFAULT ({random}),
    created_at {time} NOT NULL DEFAULT CURRENT_TIMESTAMP,
    workflow TEXT,
    arguments {json},
    key TEXT,
    token TEXT,
    payload {json},
    resume_id TEXT,
    message BYTEA,
    refusal TEXT
)""",
    "CREATE INDEX IF NOT EXISTS tarry_outbox_waiting ON tarry.outbox (id) WHERE refusal IS NULL",
    """CREATE TABLE IF NOT EXISTS tarry.outbox_store (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    outbox_id TEXT NOT NULL,
    store_id TEXT NOT NULL,
    key_ids TEXT NOT NULL
)""",
    """CREATE TABLE IF NOT EXISTS tarry.once (
    run_id TEXT NOT NULL,
    step_id TEXT NOT NULL,
    name TEXT NOT NULL,
    writer TEXT NOT NULL,
    result BYTEA,
    PRIMARY KEY (run_id, step_id, name)
)""",
]
_TYPES = {
    "postgres": {
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "random": "gen_random_uuid()::text",
        "time": "TIMESTAMPTZ",
        "json": "JSONB",
    },
    "sqlite": {
        "serial": "INTEGER PRIMARY KEY",
        "random": "lower(hex(randomblob(16)))",
        "time": "TEXT",
        "json": "TEXT",
    },
}
# `IF NOT EXISTS` would need the right to create a schema even where there is one.
CREATE_SCHEMA = """DO $$ BEGIN
    IF to_regnamespace('tarry') IS NULL THEN CREATE SCHEMA tarry; END IF;
END $$"""
_DOORBELL = [
    f"""CREATE OR REPLACE FUNCTION tarry.ring() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_notify('{CHANNEL}', '');
    RETURN NULL;
END $$""",
    "DROP TRIGGER IF EXISTS ring ON tarry.outbox",
    "CREATE TRIGGER ring AFTER INSERT ON tarry.outbox EXECUTE FUNCTION tarry.ring()",
]
_SPELLINGS = {
    "sqlite": {"tarry.": "tarry_", " BYTEA": " BLOB", "octet_length(": "length("},
    "postgres": {"json_each(": "json_array_elements_text("},
}
EXIST = {
    "postgres": "SELECT 1 FROM pg_tables WHERE schemaname = 'tarry' AND tablename = 'once'",
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = 'tarry_once'",
}


def in_dialect(text: str, dialect: Dialect) -> str:
    for portable, own in _SPELLINGS[dialect].items():
        text = text.replace(portable, own)
    return text


def creating(dialect: Dialect) -> list[str]:
    tables = [in_dialect(each.format_map(_TYPES[dialect]), dialect) for each in _TABLES]
    return tables if dialect == "sqlite" else [CREATE_SCHEMA, *tables, *_DOORBELL]
