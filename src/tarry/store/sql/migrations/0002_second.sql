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
CREATE INDEX runs_stalled ON tarry.runs (workflow, offered_upto) WHERE offered_upto IS NOT NULL;

-- In quotes, as an index has no format in its name.
DROP INDEX tarry."runs_children";
CREATE INDEX runs_children ON tarry.runs (parent, created_at) WHERE parent IS NOT NULL;

ALTER TABLE tarry.past_hooks ADD COLUMN shape TEXT NOT NULL DEFAULT '';

ALTER TABLE tarry.workers ADD COLUMN build TEXT NOT NULL DEFAULT '';
ALTER TABLE tarry.workers ADD COLUMN arrival BIGINT NOT NULL DEFAULT 0;

CREATE TABLE tarry.counters (name TEXT COLLATE "C" PRIMARY KEY, value BIGINT NOT NULL) WITHOUT ROWID;

ALTER TABLE tarry.tokens ADD COLUMN packed_extras BYTEA;
