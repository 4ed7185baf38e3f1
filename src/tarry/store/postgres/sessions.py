"""The settings that tarry's statements run under."""

from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.postgres.link import Connection

PATIENCE_MS = round(PATIENCE_SECONDS * 1000)
SETTINGS = {
    # Every query here is meant for an index, also when it was planned while the tables were empty.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_bitmapscan": "off",
    "jit_above_cost": -1,  # not `jit` itself, which asyncpg would copy to a pool's session
    "plan_cache_mode": "force_generic_plan",
    "datestyle": "ISO",
    "lock_timeout": PATIENCE_MS,
    "idle_in_transaction_session_timeout": PATIENCE_MS,  # frees a paused worker's locks
    "default_transaction_isolation": "'read committed'",
}
# A server's `off` would lose acknowledged commits in a crash. Any other choice of its stands.
_SYNCHRONOUS = "replace(current_setting('synchronous_commit'), 'off', 'on')"
DURABLY = f"set_config('synchronous_commit', {_SYNCHRONOUS}, true)"
_SET = "".join(f"SET {name} = {value};" for name, value in SETTINGS.items())
FOR_THE_SESSION = f"{_SET} SELECT set_config('synchronous_commit', {_SYNCHRONOUS}, false);"
BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED;"
BEGIN_DURABLY = f"{BEGIN} SELECT {DURABLY};"
BEGIN_POOLED = BEGIN_DURABLY + _SET.replace("SET ", "SET LOCAL ")


async def configure(connection: Connection, *, pooled: bool) -> None:
    if not pooled:
        await connection.execute(FOR_THE_SESSION)
        return
    # asyncpg asks the server about each type at its first use, which must stay on one session.
    await connection.execute(BEGIN)
    await connection.fetch("SELECT '{}'::bytea[], ARRAY[ROW(1)]")
    await connection.execute("COMMIT")
