-- One text serves both stores: sql.py drops the schema's name and the collation for SQLite, and
-- WITHOUT ROWID for PostgreSQL. Times are microseconds since the epoch. rows.py explains the columns.

CREATE TABLE tarry.runs (
    id TEXT COLLATE "C" PRIMARY KEY,
    workflow TEXT COLLATE "C" NOT NULL,
    status TEXT COLLATE "C" NOT NULL,
    created_at BIGINT NOT NULL,
    secret BYTEA NOT NULL,
    parent TEXT COLLATE "C",
    ended_at BIGINT,
    error_code TEXT,
    owner TEXT COLLATE "C",
    epoch BIGINT NOT NULL,
    alert BIGINT NOT NULL,
    wake_at BIGINT,
    log BIGINT NOT NULL,
    length BIGINT NOT NULL,
    size BIGINT NOT NULL,
    applied BIGINT NOT NULL,
    mail_taken BIGINT NOT NULL,
    mail_end BIGINT NOT NULL,
    mail_bytes BIGINT NOT NULL,
    buffered BIGINT NOT NULL,
    buffered_bytes BIGINT NOT NULL,
    packed_extras BYTEA
) WITHOUT ROWID;
CREATE INDEX runs_due ON tarry.runs (workflow, wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX runs_owned ON tarry.runs (owner, alert) WHERE owner IS NOT NULL;
CREATE INDEX runs_children ON tarry.runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX runs_listed ON tarry.runs (status, workflow, created_at);

CREATE TABLE tarry.log (
    run_id TEXT COLLATE "C" NOT NULL,
    log BIGINT NOT NULL,
    upto BIGINT NOT NULL,
    events BYTEA NOT NULL,
    PRIMARY KEY (run_id, log, upto)
);

CREATE TABLE tarry.mail (
    run_id TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    accepted_at BIGINT NOT NULL,
    event BYTEA NOT NULL,
    PRIMARY KEY (run_id, seq)
);

CREATE TABLE tarry.tokens (
    token TEXT COLLATE "C" PRIMARY KEY,
    live BIGINT NOT NULL,
    hook_id TEXT COLLATE "C",
    run_id TEXT COLLATE "C",
    created_at BIGINT NOT NULL,
    shape TEXT NOT NULL,
    retain_until BIGINT,
    reserved_for TEXT COLLATE "C",
    held_first BIGINT NOT NULL,
    held_end BIGINT NOT NULL,
    held_bytes BIGINT NOT NULL,
    webhook BYTEA,
    metadata BYTEA
) WITHOUT ROWID;
CREATE INDEX tokens_of_run ON tarry.tokens (run_id);
CREATE INDEX tokens_in_use ON tarry.tokens (token)
    WHERE live = 1 OR retain_until IS NOT NULL OR reserved_for IS NOT NULL OR held_bytes > 0;

CREATE TABLE tarry.past_hooks (
    token TEXT COLLATE "C" NOT NULL,
    hook_id TEXT COLLATE "C" NOT NULL,
    run_id TEXT COLLATE "C" NOT NULL,
    created_at BIGINT NOT NULL,
    metadata BYTEA,
    PRIMARY KEY (token, hook_id)
);
CREATE INDEX past_hooks_of_run ON tarry.past_hooks (run_id);
CREATE INDEX past_hooks_in_order ON tarry.past_hooks (token, created_at);

CREATE TABLE tarry.held (
    token TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    accepted_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    event BYTEA NOT NULL,
    PRIMARY KEY (token, seq)
);
CREATE INDEX held_expiry ON tarry.held (expires_at);

CREATE TABLE tarry.resumes (
    token TEXT COLLATE "C" NOT NULL,
    resume_id TEXT COLLATE "C" NOT NULL,
    digest BYTEA NOT NULL,
    run_id TEXT COLLATE "C",
    hook_id TEXT COLLATE "C",
    outlives_hook BIGINT NOT NULL,
    answer BYTEA,
    PRIMARY KEY (token, resume_id)
) WITHOUT ROWID;

CREATE TABLE tarry.run_resumes (
    run_id TEXT COLLATE "C" NOT NULL,
    resume_id TEXT COLLATE "C" NOT NULL,
    token TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (run_id, resume_id)
) WITHOUT ROWID;

CREATE TABLE tarry.start_keys (
    key TEXT COLLATE "C" NOT NULL,
    namespace TEXT COLLATE "C" NOT NULL,
    run_id TEXT COLLATE "C" NOT NULL,
    digest BYTEA NOT NULL,
    PRIMARY KEY (key, namespace)
) WITHOUT ROWID;

CREATE TABLE tarry.watchers (
    run_id TEXT COLLATE "C" NOT NULL,
    waiter TEXT COLLATE "C" NOT NULL,
    op BIGINT NOT NULL,
    PRIMARY KEY (run_id, waiter, op)
) WITHOUT ROWID;

CREATE TABLE tarry.attributes (
    key TEXT COLLATE "C" NOT NULL,
    value TEXT COLLATE "C" NOT NULL,
    created_at BIGINT NOT NULL,
    run_id TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (key, value, created_at, run_id)
) WITHOUT ROWID;

CREATE TABLE tarry.streams (
    run_id TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    length BIGINT NOT NULL,
    closed BIGINT NOT NULL,
    last_write TEXT NOT NULL,
    PRIMARY KEY (run_id, name)
) WITHOUT ROWID;

CREATE TABLE tarry.chunks (
    run_id TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    value BYTEA NOT NULL,
    PRIMARY KEY (run_id, name, seq)
);

CREATE TABLE tarry.workers (
    id TEXT COLLATE "C" PRIMARY KEY,
    host TEXT NOT NULL,
    pid BIGINT NOT NULL,
    started_at BIGINT NOT NULL,
    lease_until BIGINT NOT NULL,
    release TEXT NOT NULL,
    protocol BIGINT NOT NULL,
    workflows TEXT NOT NULL,
    limits TEXT NOT NULL,
    draining BIGINT NOT NULL
) WITHOUT ROWID;

CREATE TABLE tarry.limits (step TEXT COLLATE "C" PRIMARY KEY, usage BYTEA NOT NULL) WITHOUT ROWID;
CREATE TABLE tarry.schedules (name TEXT COLLATE "C" PRIMARY KEY, last_tick BIGINT NOT NULL) WITHOUT ROWID;
CREATE TABLE tarry.shapes (id TEXT COLLATE "C" PRIMARY KEY, json_schema TEXT NOT NULL);
