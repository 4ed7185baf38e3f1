-- Format 2. New columns go last and have a default, so that a row of format 1 reads as it is.

ALTER TABLE tarry.runs ADD COLUMN mail_checksum BIGINT NOT NULL DEFAULT 0;

-- Format 1 kept each write's receipt as a chunk at a negative place. Only its own processes, which
-- can no longer write, would repeat those writes.
CREATE TABLE tarry.stream_writes (
    run_id TEXT COLLATE "C" NOT NULL,
    write_id TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (run_id, write_id)
) WITHOUT ROWID;
DELETE FROM tarry.chunks WHERE seq < 0;

-- It held the step's id, a space, and an id of 26 characters.
ALTER TABLE tarry.streams RENAME COLUMN last_write TO last_step;
UPDATE tarry.streams SET last_step = substr(last_step, 1, length(last_step) - 27);

CREATE TABLE tarry.pieces (
    run_id TEXT COLLATE "C" NOT NULL,
    digest TEXT COLLATE "C" NOT NULL,
    log BIGINT NOT NULL,
    flags BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (run_id, digest)
);

ALTER TABLE tarry.runs ADD COLUMN first_build TEXT;
ALTER TABLE tarry.runs ADD COLUMN last_build TEXT;
ALTER TABLE tarry.runs ADD COLUMN python TEXT;
ALTER TABLE tarry.runs ADD COLUMN offered_upto BIGINT;
ALTER TABLE tarry.runs ADD COLUMN deadline BIGINT;
CREATE INDEX runs_stalled ON tarry.runs (workflow, offered_upto) WHERE offered_upto IS NOT NULL;

-- In quotes, as an index has no format in its name.
DROP INDEX tarry."runs_children";
CREATE INDEX runs_children ON tarry.runs (parent, created_at) WHERE parent IS NOT NULL;

ALTER TABLE tarry.past_hooks ADD COLUMN shape TEXT NOT NULL DEFAULT '';

ALTER TABLE tarry.workers ADD COLUMN build TEXT NOT NULL DEFAULT '';
ALTER TABLE tarry.workers ADD COLUMN arrival BIGINT NOT NULL DEFAULT 0;
ALTER TABLE tarry.workers ADD COLUMN lease BIGINT NOT NULL DEFAULT 0;
ALTER TABLE tarry.workers ADD COLUMN presence BIGINT NOT NULL DEFAULT 0;

CREATE TABLE tarry.counters (name TEXT COLLATE "C" PRIMARY KEY, value BIGINT NOT NULL) WITHOUT ROWID;

ALTER TABLE tarry.tokens ADD COLUMN packed_extras BYTEA;

ALTER TABLE tarry.chunks ADD COLUMN step_id TEXT COLLATE "C" NOT NULL DEFAULT '';
CREATE INDEX chunks_of_step ON tarry.chunks (step_id, seq);
ALTER TABLE tarry.streams ADD COLUMN withdrawn BIGINT NOT NULL DEFAULT 0;
ALTER TABLE tarry.streams ADD COLUMN withdrawals BIGINT NOT NULL DEFAULT 0;
CREATE INDEX streams_closed ON tarry.streams (last_step) WHERE closed = 1;

CREATE TABLE tarry.withdrawals (
    run_id TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    number BIGINT NOT NULL,
    first_seq BIGINT NOT NULL,
    PRIMARY KEY (run_id, name, number)
) WITHOUT ROWID;

CREATE TABLE tarry.checkpoints (
    run_id TEXT COLLATE "C" NOT NULL,
    step_id TEXT COLLATE "C" NOT NULL,
    marks BYTEA NOT NULL,
    value BYTEA NOT NULL,
    PRIMARY KEY (run_id, step_id)
);

CREATE TABLE tarry.states (
    run_id TEXT COLLATE "C" PRIMARY KEY,
    value BYTEA NOT NULL
);

ALTER TABLE tarry.workers RENAME COLUMN limits TO packed_duties;
UPDATE tarry.workers SET packed_duties = '{}';

ALTER TABLE tarry.runs ADD COLUMN place TEXT COLLATE "C";
DROP INDEX tarry."runs_due";
CREATE INDEX runs_due ON tarry.runs (workflow, wake_at) WHERE wake_at IS NOT NULL AND place IS NULL;
CREATE INDEX runs_in_line ON tarry.runs (workflow, place) WHERE wake_at IS NOT NULL AND place IS NOT NULL;

CREATE TABLE tarry.work (
    run_id TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    route TEXT COLLATE "C" NOT NULL,
    place TEXT COLLATE "C" NOT NULL,
    since BIGINT NOT NULL,
    manner TEXT COLLATE "C" NOT NULL,
    limit_name TEXT COLLATE "C",
    limit_line TEXT COLLATE "C",
    line TEXT COLLATE "C",
    worker TEXT COLLATE "C",
    called BIGINT NOT NULL,
    sharers BIGINT NOT NULL,
    packed_call BYTEA,
    PRIMARY KEY (run_id, name)
);
CREATE INDEX work_in_line ON tarry.work (line, place) WHERE line IS NOT NULL;
CREATE INDEX work_by_manner ON tarry.work (manner, since);
CREATE INDEX work_of_worker ON tarry.work (worker) WHERE worker IS NOT NULL;

CREATE TABLE tarry.terms (name TEXT COLLATE "C" PRIMARY KEY, packed BYTEA NOT NULL) WITHOUT ROWID;

-- A step's recent starts still count towards its rate.
ALTER TABLE tarry.limits RENAME COLUMN step TO line;
ALTER TABLE tarry.limits RENAME COLUMN usage TO packed_usage;
ALTER TABLE tarry.limits ADD COLUMN name TEXT COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE tarry.limits ADD COLUMN per TEXT COLLATE "C";
ALTER TABLE tarry.limits ADD COLUMN workflow TEXT COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE tarry.limits ADD COLUMN ready_at BIGINT;
ALTER TABLE tarry.limits ADD COLUMN checked_at BIGINT;
UPDATE tarry.limits SET name = 'step/' || line, line = '#step/' || line;
CREATE INDEX limits_of_name ON tarry.limits (name, line);
CREATE INDEX limits_ready ON tarry.limits (workflow, ready_at) WHERE ready_at IS NOT NULL;
CREATE INDEX limits_checked ON tarry.limits (checked_at) WHERE checked_at IS NOT NULL;

ALTER TABLE tarry.schedules RENAME COLUMN last_tick TO seen_upto;
ALTER TABLE tarry.schedules ADD COLUMN workflow TEXT COLLATE "C" NOT NULL DEFAULT '';
ALTER TABLE tarry.schedules ADD COLUMN next_at BIGINT;
ALTER TABLE tarry.schedules ADD COLUMN checked_at BIGINT;
ALTER TABLE tarry.schedules ADD COLUMN declared_by BIGINT;
ALTER TABLE tarry.schedules ADD COLUMN last_run_id TEXT;
ALTER TABLE tarry.schedules ADD COLUMN last_ticks_run_id TEXT;
ALTER TABLE tarry.schedules ADD COLUMN pruned_upto BIGINT NOT NULL DEFAULT 0;
ALTER TABLE tarry.schedules ADD COLUMN packed_plan BYTEA;
CREATE INDEX schedules_due ON tarry.schedules (workflow, next_at) WHERE next_at IS NOT NULL;
CREATE INDEX schedules_checked ON tarry.schedules (checked_at) WHERE checked_at IS NOT NULL;
CREATE INDEX schedules_declared ON tarry.schedules (declared_by) WHERE declared_by IS NOT NULL;

-- A store that is not blank has values in the clear.
CREATE TABLE tarry.charter (edition BIGINT PRIMARY KEY, packed BYTEA) WITHOUT ROWID;
INSERT INTO tarry.charter SELECT 1, NULL
WHERE EXISTS (SELECT 1 FROM tarry.runs) OR EXISTS (SELECT 1 FROM tarry.tokens);

CREATE TABLE tarry.workflows (name TEXT COLLATE "C" PRIMARY KEY, is_known BIGINT NOT NULL) WITHOUT ROWID;
INSERT INTO tarry.workflows SELECT DISTINCT workflow, 1 FROM tarry.runs WHERE status <> 'pending';

CREATE TABLE tarry.signatures (name TEXT COLLATE "C" PRIMARY KEY, json_schema TEXT NOT NULL);

CREATE INDEX runs_failed ON tarry.runs (workflow, ended_at) WHERE status = 'failed';

CREATE TABLE tarry.outboxes (
    id TEXT COLLATE "C" PRIMARY KEY,
    turn BIGINT NOT NULL,
    worker TEXT NOT NULL,
    packed_verdicts BYTEA
);

CREATE TABLE tarry.past_logs (
    run_id TEXT COLLATE "C" NOT NULL,
    log BIGINT NOT NULL,
    first_log BIGINT NOT NULL,
    ended_at BIGINT NOT NULL,
    PRIMARY KEY (run_id, log)
) WITHOUT ROWID;
CREATE INDEX past_logs_by_age ON tarry.past_logs (ended_at);
INSERT INTO tarry.past_logs SELECT id, log - 1, 0, NOW_IN_SECONDS * 1000000 FROM tarry.runs WHERE log > 0;

CREATE INDEX watchers_waiting ON tarry.watchers (waiter);
