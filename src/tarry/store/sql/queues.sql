-- Work that waits, its limits, and schedules. model/lines.py explains a place.
--
-- `ends` gives the first and last place of each line that is not empty. `hops` goes through a line
-- from one beginning of `width` characters to the next. It gives the first and last place of each,
-- and the last of the whole range.

-- name: ends_of_work
SELECT w.value,
    (SELECT min(place) FROM tarry.work WHERE line = w.value AND place IS NOT NULL),
    (SELECT max(place) FROM tarry.work WHERE line = w.value AND place IS NOT NULL)
FROM json_each(:lines) AS w
WHERE (SELECT min(place) FROM tarry.work WHERE line = w.value AND place IS NOT NULL) IS NOT NULL;

-- name: hops_of_work
WITH RECURSIVE hops (first, number) AS (
    SELECT min(place), 1 FROM tarry.work WHERE line = :line
      AND place > :after AND place < :before
    UNION ALL
    SELECT (
        SELECT min(place) FROM tarry.work WHERE line = :line
          AND place > substr(hops.first, 1, :width) || '~' AND place < :before
    ), number + 1
    FROM hops WHERE hops.first IS NOT NULL AND number < :most
)
SELECT hops.first, (
    SELECT max(place) FROM tarry.work WHERE line = :line
      AND place < substr(hops.first, 1, :width) || '~'
), (SELECT max(place) FROM tarry.work WHERE line = :line AND place < :before)
FROM hops WHERE hops.first IS NOT NULL;

-- name: ends_of_runs
SELECT w.value,
    (SELECT min(place) FROM tarry.runs WHERE workflow = w.value AND wake_at IS NOT NULL AND place IS NOT NULL),
    (SELECT max(place) FROM tarry.runs WHERE workflow = w.value AND wake_at IS NOT NULL AND place IS NOT NULL)
FROM json_each(:lines) AS w
WHERE (SELECT min(place) FROM tarry.runs WHERE workflow = w.value AND wake_at IS NOT NULL AND place IS NOT NULL) IS NOT NULL;

-- name: hops_of_runs
WITH RECURSIVE hops (first, number) AS (
    SELECT min(place), 1 FROM tarry.runs WHERE workflow = :line AND wake_at IS NOT NULL
      AND place > :after AND place < :before
    UNION ALL
    SELECT (
        SELECT min(place) FROM tarry.runs WHERE workflow = :line AND wake_at IS NOT NULL
          AND place > substr(hops.first, 1, :width) || '~' AND place < :before
    ), number + 1
    FROM hops WHERE hops.first IS NOT NULL AND number < :most
)
SELECT hops.first, (
    SELECT max(place) FROM tarry.runs WHERE workflow = :line AND wake_at IS NOT NULL
      AND place < substr(hops.first, 1, :width) || '~'
), (SELECT max(place) FROM tarry.runs WHERE workflow = :line AND wake_at IS NOT NULL AND place < :before)
FROM hops WHERE hops.first IS NOT NULL;

-- name: work
SELECT * FROM tarry.work WHERE run_id = :run_id AND name = :name;

-- name: work_of_worker
SELECT * FROM tarry.work WHERE worker = :worker;

-- name: work_of_run
SELECT * FROM tarry.work WHERE run_id = :run_id LIMIT :limit;

-- name: manners
WITH RECURSIVE manners (manner) AS (
    SELECT min(manner) FROM tarry.work WHERE manner > ''
    UNION ALL
    SELECT (SELECT min(manner) FROM tarry.work WHERE manner > manners.manner)
    FROM manners WHERE manner IS NOT NULL
)
SELECT manner FROM manners WHERE manner IS NOT NULL;

-- name: waiting_in_manner
SELECT * FROM tarry.work WHERE manner = :manner AND since <= :since AND line IS NOT NULL
ORDER BY since LIMIT :limit;

-- name: backlog_in_manner
SELECT min(route), min(limit_name), min(since), count(*) FROM (
    SELECT route, limit_name, since FROM tarry.work WHERE manner = :manner AND line IS NOT NULL
    ORDER BY since LIMIT :limit
) AS sample;

-- name: routes_with_work
WITH RECURSIVE routes (line) AS (
    SELECT min(line) FROM tarry.work WHERE line > '$'
    UNION ALL
    SELECT (SELECT min(line) FROM tarry.work WHERE line > routes.line) FROM routes WHERE line IS NOT NULL
)
SELECT line,
    (SELECT count(*) FROM (SELECT 1 FROM tarry.work WHERE line = routes.line LIMIT :limit) AS sample),
    (SELECT since FROM tarry.work WHERE line = routes.line ORDER BY place LIMIT 1)
FROM routes WHERE line IS NOT NULL;

-- name: limits_ready.sqlite
SELECT l.*, (SELECT packed FROM tarry.terms WHERE name = l.name)
FROM json_each(:workflows) AS w CROSS JOIN tarry.limits AS l
WHERE l.line IN (
    SELECT line FROM tarry.limits WHERE workflow = w.value AND ready_at <= :now
    ORDER BY ready_at LIMIT :limit
)
ORDER BY l.ready_at LIMIT :limit;

-- name: limits_ready.postgres
SELECT l.*, (SELECT packed FROM tarry.terms WHERE name = l.name)
FROM json_each(:workflows) AS w, LATERAL (
    SELECT * FROM tarry.limits WHERE workflow = w.value COLLATE "C" AND ready_at <= :now
    ORDER BY ready_at LIMIT :limit
) AS l
ORDER BY l.ready_at LIMIT :limit;

-- name: next_ready
SELECT
    min((SELECT min(ready_at) FROM tarry.limits WHERE workflow = w.value AND ready_at IS NOT NULL)),
    (SELECT max(checked_at) FROM tarry.limits WHERE checked_at > 0)
FROM json_each(:workflows) AS w;

-- name: limits_checked_after
SELECT name, line FROM tarry.limits WHERE checked_at > :after LIMIT :limit;

-- name: limit
SELECT * FROM tarry.limits WHERE line = :line;

-- name: uses_of_limit
SELECT * FROM tarry.limits WHERE name = :name AND line > :after ORDER BY line LIMIT :limit;

-- name: terms
SELECT * FROM tarry.terms WHERE name > :after ORDER BY name LIMIT :limit;

-- name: next_ticks
SELECT w.value,
    (SELECT min(next_at) FROM tarry.schedules WHERE workflow = w.value AND next_at IS NOT NULL),
    (SELECT max(checked_at) FROM tarry.schedules WHERE checked_at > 0)
FROM json_each(:workflows) AS w;

-- name: schedules_due
SELECT name FROM tarry.schedules WHERE workflow = :workflow AND next_at <= :now
ORDER BY next_at LIMIT :limit;

-- name: schedules_checked_after
SELECT name FROM tarry.schedules WHERE checked_at > :after LIMIT :limit;

-- name: schedules_declared
SELECT name, workflow FROM tarry.schedules WHERE declared_by >= 0;

-- name: schedule
SELECT * FROM tarry.schedules WHERE name = :name AND packed_plan IS NOT NULL;

-- name: schedules_between
SELECT * FROM tarry.schedules
WHERE name >= :first AND name <> :after AND name <= :last AND packed_plan IS NOT NULL
ORDER BY name LIMIT :limit;
