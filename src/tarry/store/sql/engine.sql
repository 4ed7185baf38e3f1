-- What workers and clients read. A query serves both stores, unless its name ends in a dialect.
-- A list is passed as JSON text.

-- name: due.sqlite
-- The workflows take turns, in the order listed.
SELECT r.* FROM json_each(:workflows) AS w CROSS JOIN tarry.runs AS r
WHERE r.id IN (
    SELECT id FROM tarry.runs WHERE workflow = w.value AND wake_at <= :now AND place IS NULL
    ORDER BY wake_at LIMIT :limit
)
ORDER BY row_number() OVER (PARTITION BY w.key ORDER BY r.wake_at), w.key LIMIT :limit;

-- name: due.postgres
SELECT r.* FROM json_array_elements_text(:workflows) WITH ORDINALITY AS w, LATERAL (
    SELECT * FROM tarry.runs WHERE workflow = w.value COLLATE "C" AND wake_at <= :now AND place IS NULL
    ORDER BY wake_at LIMIT :limit FOR UPDATE SKIP LOCKED
) AS r
ORDER BY row_number() OVER (PARTITION BY w.ordinality ORDER BY r.wake_at), w.ordinality LIMIT :limit;

-- name: due_unlocked.postgres
SELECT r.* FROM json_array_elements_text(:workflows) WITH ORDINALITY AS w, LATERAL (
    SELECT *, xmin FROM tarry.runs WHERE workflow = w.value COLLATE "C" AND wake_at <= :now AND place IS NULL
    ORDER BY wake_at LIMIT :limit
) AS r
ORDER BY row_number() OVER (PARTITION BY w.ordinality ORDER BY r.wake_at), w.ordinality LIMIT :limit;

-- name: next_due
-- Of the runs with no place, the first of those with one, and of the posts that expire.
SELECT
    min((SELECT min(wake_at) FROM tarry.runs WHERE workflow = w.value AND wake_at IS NOT NULL AND place IS NULL)),
    min((SELECT min(place) FROM tarry.runs WHERE workflow = w.value AND wake_at IS NOT NULL AND place IS NOT NULL)),
    (SELECT min(expires_at) FROM tarry.held)
FROM json_each(:workflows) AS w;

-- name: untried
-- Stalled runs that a worker has yet to try, as it arrived after they were last offered.
SELECT id FROM tarry.runs WHERE workflow = :workflow AND offered_upto < :arrival LIMIT :limit;

-- name: workflows_untried
SELECT w.value FROM json_each(:workflows) AS w
WHERE (
    SELECT min(offered_upto) FROM tarry.runs WHERE workflow = w.value AND offered_upto IS NOT NULL
) < :arrival;

-- name: alerted
SELECT id FROM tarry.runs WHERE owner = :worker AND alert = 1;

-- name: not_owned
SELECT w.value FROM json_each(:runs) AS w
WHERE NOT EXISTS (SELECT 1 FROM tarry.runs WHERE id = w.value AND owner = :worker);

-- name: owned
SELECT id FROM tarry.runs WHERE owner = :worker;

-- name: expired_held
SELECT token, seq FROM tarry.held WHERE expires_at <= :now ORDER BY expires_at LIMIT :limit;

-- name: workers
SELECT * FROM tarry.workers ORDER BY started_at, id;

-- name: counter
SELECT value FROM tarry.counters WHERE name = :name;

-- name: leased_workers
SELECT id, host, pid FROM tarry.workers WHERE lease_until > :now ORDER BY started_at, id;

-- name: run
SELECT * FROM tarry.runs WHERE id = :run_id;

-- name: run_ending
SELECT r.id, r.log, r.length, CASE WHEN r.ended_at IS NOT NULL THEN (
    SELECT events FROM tarry.log WHERE run_id = r.id AND log = r.log AND upto = r.length
) END
FROM tarry.runs AS r WHERE r.id = :run_id;

-- name: run_endings
SELECT r.id, r.log, r.length, (
    SELECT events FROM tarry.log WHERE run_id = r.id AND log = r.log AND upto = r.length
)
FROM json_each(:runs) AS w CROSS JOIN tarry.runs AS r
WHERE r.id = w.value COLLATE "C" AND r.ended_at IS NOT NULL;

-- name: log_page
-- Rows up to the first that reaches `bytes`. The others are only measured.
-- It has no join, which a plan that was made for an empty table might run in square time.
SELECT * FROM tarry.log
WHERE run_id = :run_id AND log = :log AND upto > :after AND upto <= (
    SELECT max(upto) FROM (
        SELECT upto, sum(size) OVER (ORDER BY upto) - size AS bytes_before FROM (
            SELECT upto, length(events) AS size FROM tarry.log
            WHERE run_id = :run_id AND log = :log AND upto > :after AND upto <= :upto
            ORDER BY upto LIMIT :limit
        ) AS sizes
    ) AS page WHERE bytes_before < CAST(:bytes AS BIGINT)
)
ORDER BY upto;

-- name: pieces.sqlite
SELECT p.* FROM json_each(:digests) AS d CROSS JOIN tarry.pieces AS p
WHERE p.run_id = :run_id AND p.digest = d.value;

-- name: pieces.postgres
SELECT p.* FROM json_each(:digests) AS d, LATERAL (
    SELECT * FROM tarry.pieces WHERE run_id = :run_id AND digest = d.value COLLATE "C" LIMIT 1
) AS p;

-- name: digests_stored
SELECT d.value FROM json_each(:digests) AS d
WHERE (SELECT 1 FROM tarry.pieces WHERE run_id = :run_id AND digest = d.value COLLATE "C") = 1;

-- name: log_holding.sqlite
SELECT * FROM tarry.log WHERE run_id = :owner AND instr(events, :bytes) > 0 LIMIT 8;

-- name: log_holding.postgres
SELECT * FROM tarry.log WHERE run_id = :owner AND position(CAST(:bytes AS BYTEA) IN events) > 0 LIMIT 8;

-- name: mail_holding.sqlite
SELECT * FROM tarry.mail WHERE run_id = :owner AND instr(event, :bytes) > 0 LIMIT 8;

-- name: mail_holding.postgres
SELECT * FROM tarry.mail WHERE run_id = :owner AND position(CAST(:bytes AS BYTEA) IN event) > 0 LIMIT 8;

-- name: held_holding.sqlite
SELECT * FROM tarry.held WHERE token = :owner AND instr(event, :bytes) > 0 LIMIT 8;

-- name: held_holding.postgres
SELECT * FROM tarry.held WHERE token = :owner AND position(CAST(:bytes AS BYTEA) IN event) > 0 LIMIT 8;

-- name: token
SELECT * FROM tarry.tokens WHERE token = :token;

-- name: schema_of_hook
SELECT json_schema FROM tarry.shapes WHERE id = coalesce(
    (SELECT shape FROM tarry.tokens WHERE token = :token AND hook_id = :hook_id),
    (SELECT shape FROM tarry.past_hooks WHERE token = :token AND hook_id = :hook_id)
) COLLATE "C";

-- name: answer
-- With whether one may yet come. A payload that is held waits while its token has a run.
SELECT a.*, CASE
    WHEN a.run_id IS NULL THEN EXISTS (
        SELECT 1 FROM tarry.tokens AS t
        JOIN tarry.runs AS r ON r.id = coalesce(t.reserved_for, t.run_id)
        WHERE t.token = a.token AND r.ended_at IS NULL
    )
    WHEN a.outlives_hook = 1 THEN EXISTS (SELECT 1 FROM tarry.runs WHERE id = a.run_id AND ended_at IS NULL)
    ELSE EXISTS (SELECT 1 FROM tarry.tokens WHERE token = a.token AND hook_id = a.hook_id AND live = 1)
END
FROM tarry.resumes AS a WHERE a.token = :token AND a.resume_id = :resume_id;

-- name: stream_page
-- With the first place that was withdrawn since the reader last looked.
SELECT r.ended_at, s.length, s.withdrawn, s.closed, s.withdrawals, (
    SELECT min(first_seq) FROM tarry.withdrawals
    WHERE run_id = :run_id AND name = :name AND number > :seen
), c.seq, c.value
FROM tarry.runs AS r
LEFT JOIN tarry.streams AS s ON s.run_id = r.id AND s.name = :name
LEFT JOIN (
    SELECT seq, value FROM tarry.chunks
    WHERE run_id = :run_id AND name = :name AND seq >= :first ORDER BY seq LIMIT :limit
) AS c ON true
WHERE r.id = :run_id ORDER BY c.seq;

-- name: chunks_before
SELECT count(*) FROM tarry.chunks WHERE run_id = :run_id AND name = :name AND seq < :seq;

-- name: chunk_at
SELECT seq FROM tarry.chunks WHERE run_id = :run_id AND name = :name
ORDER BY seq LIMIT 1 OFFSET :skip;

-- name: chunks_of_step
-- The stream is compared in a way that keeps its own index out of the plan.
SELECT * FROM tarry.chunks
WHERE step_id = :step_id AND seq >= :first AND run_id || '' = :run_id AND name || '' = :name
ORDER BY seq LIMIT :limit OFFSET :skip;

-- name: streams_of_step
-- Those that it has written to, and then those that it has closed.
SELECT run_id, name, 0 FROM tarry.chunks WHERE step_id = :step_id
UNION
SELECT run_id, name, 1 FROM tarry.streams WHERE last_step = :step_id AND closed = 1;

-- name: checkpoint
SELECT * FROM tarry.checkpoints WHERE run_id = :run_id AND step_id = :step_id;

-- name: state
SELECT * FROM tarry.states WHERE run_id = :run_id;

-- name: awaited_by
SELECT r.* FROM tarry.watchers AS w JOIN tarry.runs AS r ON r.id = w.run_id
WHERE w.run_id IN (SELECT id FROM tarry.runs WHERE parent = :run_id AND ended_at IS NULL)
    AND w.waiter = :run_id;

-- name: streams
SELECT name FROM tarry.streams WHERE run_id = :run_id ORDER BY name;

-- name: workflows_with_status
-- Hops through the index from one name to the next, however many runs each has.
WITH RECURSIVE names (workflow) AS (
    SELECT min(workflow) FROM tarry.runs WHERE status = :status
    UNION ALL
    SELECT (SELECT min(workflow) FROM tarry.runs WHERE status = :status AND workflow > names.workflow)
    FROM names WHERE workflow IS NOT NULL
)
SELECT workflow FROM names WHERE workflow IS NOT NULL;

-- name: runs_listed.sqlite
-- `groups` holds [status, workflow] pairs, each of them one range of the index.
SELECT r.* FROM json_each(:groups) AS g CROSS JOIN tarry.runs AS r
WHERE r.id IN (
    SELECT id FROM tarry.runs
    WHERE status = json_extract(g.value, '$[0]') AND workflow = json_extract(g.value, '$[1]')
      AND created_at <= :before AND (created_at < :before OR id < :before_id)
    ORDER BY created_at DESC, id DESC LIMIT :limit
)
ORDER BY r.created_at DESC, r.id DESC LIMIT :limit;

-- name: runs_listed.postgres
SELECT r.* FROM json_array_elements(:groups) AS g, LATERAL (
    SELECT * FROM tarry.runs
    WHERE status = (g.value ->> 0) COLLATE "C" AND workflow = (g.value ->> 1) COLLATE "C"
      AND created_at <= :before AND (created_at < :before OR id < :before_id)
    ORDER BY created_at DESC, id DESC LIMIT :limit
) AS r
ORDER BY r.created_at DESC, r.id DESC LIMIT :limit;

-- name: listed_floor.sqlite
-- The time at which the fullest of the groups has had `reach` more runs, or else 0.
SELECT coalesce(max((
    SELECT created_at FROM tarry.runs
    WHERE status = json_extract(g.value, '$[0]') AND workflow = json_extract(g.value, '$[1]')
      AND created_at < :before
    ORDER BY created_at DESC LIMIT 1 OFFSET :reach
)), 0) FROM json_each(:groups) AS g;

-- name: listed_floor.postgres
SELECT coalesce(max((
    SELECT created_at FROM tarry.runs
    WHERE status = (g.value ->> 0) COLLATE "C" AND workflow = (g.value ->> 1) COLLATE "C"
      AND created_at < :before
    ORDER BY created_at DESC LIMIT 1 OFFSET :reach
)), 0) FROM json_array_elements(:groups) AS g;

-- name: runs_listed_with_attribute.sqlite
-- Down to `floor`. Passing over a run takes two indexes, and not its row.
SELECT r.* FROM json_each(:groups) AS g CROSS JOIN tarry.runs AS r
WHERE r.id IN (
    SELECT id FROM tarry.runs AS k
    WHERE status = json_extract(g.value, '$[0]') AND workflow = json_extract(g.value, '$[1]')
      AND created_at BETWEEN :floor AND :before AND (created_at < :before OR id < :before_id)
      AND EXISTS (
        SELECT 1 FROM tarry.attributes
        WHERE key = :key AND value = :value AND created_at = k.created_at AND run_id = k.id
      )
    ORDER BY created_at DESC, id DESC LIMIT :limit
)
ORDER BY r.created_at DESC, r.id DESC LIMIT :limit;

-- name: runs_listed_with_attribute.postgres
SELECT r.* FROM json_array_elements(:groups) AS g, LATERAL (
    SELECT * FROM tarry.runs AS k
    WHERE status = (g.value ->> 0) COLLATE "C" AND workflow = (g.value ->> 1) COLLATE "C"
      AND created_at BETWEEN :floor AND :before AND (created_at < :before OR id < :before_id)
      AND (
        SELECT true FROM tarry.attributes
        WHERE key = :key AND value = :value AND created_at = k.created_at AND run_id = k.id
      )
    ORDER BY created_at DESC, id DESC LIMIT :limit
) AS r
ORDER BY r.created_at DESC, r.id DESC LIMIT :limit;

-- name: runs_with_attribute
SELECT r.* FROM (
    SELECT run_id FROM tarry.attributes
    WHERE key = :key AND value = :value
      AND created_at <= :before AND (created_at < :before OR run_id < :before_id)
    ORDER BY created_at DESC, run_id DESC LIMIT :limit
) AS a CROSS JOIN tarry.runs AS r
WHERE r.id = a.run_id ORDER BY r.created_at DESC, r.id DESC;

-- name: runs_with_parent
SELECT * FROM tarry.runs
WHERE parent = :parent AND created_at <= :before AND (created_at < :before OR id < :before_id)
ORDER BY created_at DESC, id DESC LIMIT :limit;

-- name: runs_with_key
SELECT r.* FROM tarry.start_keys AS k CROSS JOIN tarry.runs AS r
WHERE k.key = :key AND r.id = k.run_id
  AND r.created_at <= :before AND (r.created_at < :before OR r.id < :before_id)
ORDER BY r.created_at DESC, r.id DESC LIMIT :limit;
