-- What only the web page reads. Each status and workflow is one range of the index runs_listed.

-- name: ui_busy_ranges
-- For each range with more than :share runs since :since, when the newest of the surplus started.
SELECT (
    SELECT created_at FROM tarry.runs
    WHERE status = s.value COLLATE "C" AND workflow = w.value COLLATE "C" AND created_at >= :since
    ORDER BY created_at DESC LIMIT 1 OFFSET :share
)
FROM json_each(:statuses) AS s CROSS JOIN json_each(:workflows) AS w;

-- name: ui_runs_started.sqlite
SELECT s.value, (r.created_at - :start) / :length, count(*)
FROM json_each(:statuses) AS s CROSS JOIN json_each(:workflows) AS w CROSS JOIN tarry.runs AS r
WHERE r.status = s.value AND r.workflow = w.value AND r.created_at >= :since
GROUP BY 1, 2;

-- name: ui_runs_started.postgres
SELECT s.value, r.bucket, r.count
FROM json_each(:statuses) AS s CROSS JOIN json_each(:workflows) AS w, LATERAL (
    SELECT (created_at - :start) / :length AS bucket, count(*) FROM tarry.runs
    WHERE status = s.value COLLATE "C" AND workflow = w.value COLLATE "C" AND created_at >= :since
    GROUP BY 1
) AS r;
