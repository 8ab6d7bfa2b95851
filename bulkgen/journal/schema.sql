-- Format 1 of the journal. Columns of type BLOB hold JSON.

CREATE TABLE memory (name TEXT PRIMARY KEY, value BLOB);
CREATE TABLE recipes (name TEXT PRIMARY KEY, recipe BLOB);
CREATE TABLE runs (id INTEGER PRIMARY KEY, run BLOB);

-- An answer belongs to a request: a row's key (its id, or "hash#occurrence") and the hash of what it asks.
CREATE TABLE requests (id INTEGER PRIMARY KEY, key TEXT, hash TEXT, recipe TEXT);
CREATE UNIQUE INDEX requests_by_key ON requests (key, hash);
CREATE TABLE bodies (request INTEGER PRIMARY KEY, body BLOB);

-- An attempt is written before it is sent, as the record of an interrupted one. Its reply supersedes that.
CREATE TABLE attempts (id INTEGER PRIMARY KEY, request INTEGER, opening BLOB);
CREATE INDEX attempts_by_request ON attempts (request);
CREATE TABLE replies (attempt INTEGER PRIMARY KEY, record BLOB);

-- Where each request stands. `answer` is its good attempt, and `turn` the one that its conversation has reached.
-- A failure with `rules` stands while they are unchanged; one without is tried again by the next run.
CREATE TABLE results (
    request INTEGER PRIMARY KEY, state TEXT, code TEXT, message TEXT, rules TEXT,
    answer INTEGER, turn INTEGER, previewed INTEGER
);

-- The input as the last run read it. `earlier` is the attempt to show until the request has an answer,
-- and `published` the one that the output shows.
CREATE TABLE rows (
    position INTEGER PRIMARY KEY, id TEXT, key TEXT, request INTEGER, fate TEXT, problem TEXT,
    earlier INTEGER, published INTEGER, changed_at INTEGER
);
CREATE UNIQUE INDEX rows_by_key ON rows (key);

CREATE VIEW records AS
SELECT id, request, coalesce(record, opening) AS record, record IS NULL AS unanswered
FROM attempts LEFT JOIN replies ON attempt = id;

CREATE VIEW listing AS
SELECT *,
    CASE WHEN answered OR fate = 'kept' THEN 'ok'
         WHEN fate = 'skipped' THEN 'skipped'
         WHEN fate IN ('send', 'failed') AND state IS NOT 'failed' THEN 'pending'
         ELSE 'failed' END AS status,
    iif(answered, answer, earlier) AS content,
    NOT answered AND earlier IS NOT NULL AND (fate != 'skipped' OR earlier IS NOT answer) AS stale,
    iif(problem IS NULL, code, fate) AS error_code,
    coalesce(problem, message) AS error_message
FROM (
    SELECT rows.*, state, code, message, rules, answer,
        fate = 'done' OR (state IS 'ok' AND fate IN ('send', 'failed', 'kept')) AS answered
    FROM rows LEFT JOIN results USING (request)
);
