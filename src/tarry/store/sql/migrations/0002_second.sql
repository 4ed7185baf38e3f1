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
