-- What operators read. Each query walks one range of an index, and stops at a limit.

-- name: runs_between
SELECT * FROM tarry.runs WHERE id >= :first AND id <= :last ORDER BY id LIMIT :limit;

-- name: last_to_fail.sqlite
SELECT r.* FROM json_each(:workflows) AS w CROSS JOIN tarry.runs AS r
WHERE r.id IN (
    SELECT id FROM tarry.runs INDEXED BY runs_failed
    WHERE status = 'failed' AND workflow = w.value
      AND ended_at <= :before AND (ended_at < :before OR id < :before_id)
    ORDER BY ended_at DESC, id DESC LIMIT :limit
)
ORDER BY r.ended_at DESC, r.id DESC LIMIT :limit;

-- name: last_to_fail.postgres
SELECT r.* FROM json_each(:workflows) AS w, LATERAL (
    SELECT * FROM tarry.runs
    WHERE status = 'failed' AND workflow = w.value COLLATE "C"
      AND ended_at <= :before AND (ended_at < :before OR id < :before_id)
    ORDER BY ended_at DESC, id DESC LIMIT :limit
) AS r
ORDER BY r.ended_at DESC, r.id DESC LIMIT :limit;

-- name: count_failed_since
SELECT count(*) FROM (
    SELECT 1 FROM tarry.runs
    WHERE status = 'failed' AND workflow = :workflow AND ended_at >= :since
    ORDER BY ended_at LIMIT :limit
) AS sample;

-- name: extent_of_log
-- With all of the run's large values, as an event may hold any of them.
SELECT max(upto), sum(length(events)) + (
    SELECT coalesce(sum(length(data)), 0) FROM tarry.pieces WHERE run_id = :run_id AND log >= :log
)
FROM tarry.log WHERE run_id = :run_id AND log = :log;

-- name: signature
SELECT json_schema FROM tarry.signatures WHERE name = :name;

-- name: signatures
SELECT * FROM tarry.signatures;

-- name: live_tokens_of_run
SELECT * FROM tarry.tokens WHERE run_id = :run_id AND live = 1 LIMIT :limit;

-- name: mail_of_run
SELECT * FROM tarry.mail WHERE run_id = :run_id ORDER BY seq LIMIT :limit;

-- name: tokens_in_use.sqlite
-- The first bracket is the index's own condition. The second leaves out retentions that are over.
SELECT * FROM tarry.tokens INDEXED BY tokens_in_use
WHERE (live = 1 OR retain_until IS NOT NULL OR reserved_for IS NOT NULL OR held_bytes > 0)
  AND (live = 1 OR retain_until > :now OR reserved_for IS NOT NULL OR held_bytes > 0)
  AND token >= :first AND token <= :last
ORDER BY token LIMIT :limit;

-- name: tokens_in_use.postgres
SELECT * FROM tarry.tokens
WHERE (live = 1 OR retain_until IS NOT NULL OR reserved_for IS NOT NULL OR held_bytes > 0)
  AND (live = 1 OR retain_until > :now OR reserved_for IS NOT NULL OR held_bytes > 0)
  AND token >= :first AND token <= :last
ORDER BY token LIMIT :limit;

-- name: past_hooks_of_token
SELECT * FROM tarry.past_hooks WHERE token = :token ORDER BY created_at DESC LIMIT :limit;

-- name: held_of_token
SELECT * FROM tarry.held WHERE token = :token AND seq >= :first ORDER BY seq LIMIT :limit;

-- name: shape
SELECT json_schema FROM tarry.shapes WHERE id = :id;

-- name: count_with_status
SELECT count(*) FROM (SELECT 1 FROM tarry.runs WHERE status = :status LIMIT :limit) AS sample;

-- name: count_unfinished
SELECT count(*) FROM (
    SELECT 1 FROM tarry.runs
    WHERE status IN ('pending', 'running', 'stalled', 'paused') AND workflow = :workflow LIMIT :limit
) AS sample;

-- name: backlog_of_workflow
SELECT
    (SELECT count(*) FROM (
        SELECT 1 FROM tarry.runs WHERE status = 'stalled' AND workflow = :workflow LIMIT :limit
    ) AS stalled),
    count(*), min(wake_at)
FROM (
    SELECT wake_at FROM tarry.runs WHERE workflow = :workflow AND wake_at <= :now AND place IS NULL
    UNION ALL
    SELECT wake_at FROM tarry.runs WHERE workflow = :workflow AND wake_at IS NOT NULL AND place IS NOT NULL
    LIMIT :limit
) AS due;

-- name: left_by_worker
-- The runs that it has in memory, or has a step of, and that are not due otherwise.
SELECT r.workflow, count(*) FROM (
    SELECT id FROM tarry.runs WHERE owner = :worker
    UNION SELECT run_id FROM tarry.work WHERE worker = :worker
    LIMIT :limit
) AS had CROSS JOIN tarry.runs AS r
WHERE r.id = had.id AND r.status || '' IN ('pending', 'running')
  AND coalesce(r.owner, :worker) = :worker AND (r.wake_at IS NULL OR r.wake_at > :now)
GROUP BY r.workflow;

-- name: count_owned
SELECT count(*) FROM (SELECT 1 FROM tarry.runs WHERE owner = :worker LIMIT :limit) AS sample;

-- name: oldest_runs
SELECT created_at, id, ended_at, length, status FROM tarry.runs
WHERE status = :status AND workflow = :workflow AND created_at <= :before
  AND created_at >= :after AND (created_at > :after OR id > :after_id)
ORDER BY created_at, id LIMIT :limit;

-- name: past_logs_ended
SELECT * FROM tarry.past_logs WHERE ended_at < :before ORDER BY ended_at LIMIT :limit;

-- name: runs_absent
SELECT w.value FROM json_each(:runs) AS w
WHERE (SELECT 1 FROM tarry.runs WHERE id = w.value COLLATE "C") IS NULL;

-- name: outbox
SELECT * FROM tarry.outboxes WHERE id = :id;
