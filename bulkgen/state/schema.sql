-- Format 2 of the journal. It holds facts; `decide` says what they mean.
-- 0 and '' stand for none, since Python binds NULL slowly. A "packed" BLOB is JSON as packing.py compresses it.

CREATE TABLE memory (one INTEGER PRIMARY KEY CHECK (one = 1), value BLOB);
CREATE TABLE recipes (name TEXT PRIMARY KEY, recipe BLOB);
CREATE TABLE runs (number INTEGER PRIMARY KEY, run BLOB);
CREATE TABLE dictionaries (number INTEGER PRIMARY KEY, subject TEXT, content BLOB);

-- What is bought. The packed body is NULL once pruned, and for a request that is known only from an output.
CREATE TABLE requests (number INTEGER PRIMARY KEY, hash TEXT, body BLOB);

-- An attempt is opened before it is sent, with the record that is true if we never hear of it again. It moves to
-- `attempts` once, with its reply or as it is, and only `prune` changes it after that, by dropping its text.
CREATE TABLE openings (number INTEGER PRIMARY KEY, request INTEGER, record BLOB);
CREATE TABLE attempts (
    number INTEGER PRIMARY KEY, request INTEGER, offers INTEGER, cut_off INTEGER, substituted INTEGER,
    disallowed INTEGER, needs_verdict INTEGER, preview_run INTEGER, max_tokens INTEGER, private INTEGER, record BLOB
);
CREATE INDEX attempts_by_request ON attempts (request);
-- Several rows may link to one request. A private attempt at it, such as a repair or an editor's text, is only for the
-- rows that claim it.
CREATE TABLE claims (row INTEGER, attempt INTEGER, PRIMARY KEY (row, attempt)) WITHOUT ROWID;
CREATE TABLE tool_results (attempt INTEGER, place INTEGER, result TEXT, PRIMARY KEY (attempt, place));

-- Only ever appended to. One with row 0 holds for every row that links to its request.
CREATE TABLE verdicts (
    number INTEGER PRIMARY KEY, row INTEGER, request INTEGER, attempt INTEGER, says TEXT, run INTEGER,
    preview_run INTEGER, code TEXT, message TEXT, rules TEXT, text BLOB
);
CREATE INDEX verdicts_by_request ON verdicts (request, row);

-- Every row that an input has had, as it was last listed. One that has left has position 0, and the time in `left_at`.
-- `cells` is a digest of all that its hash was rendered from.
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, position INTEGER, id TEXT, key TEXT, hash TEXT, set_aside TEXT, problem TEXT,
    max_tokens INTEGER, kept_hashes TEXT, cells BLOB, left_at REAL
);
CREATE UNIQUE INDEX rows_by_key ON rows (key);
CREATE INDEX rows_by_cells ON rows (cells);

-- `shared_with` is the id of another row, which links to the same request and carries its cost.
CREATE TABLE links (
    row INTEGER, request INTEGER, run INTEGER, recipe TEXT, shared_with TEXT DEFAULT '', PRIMARY KEY (row, request)
) WITHOUT ROWID;

-- What the output holds for a row. `settled` is the status of a row that was ok or skipped when it was published, and
-- of which nothing has changed since. Only such a row may take a short cut.
-- `answer` is the draft if there is one, and else the same as `shown`.
CREATE TABLE lines (
    row INTEGER PRIMARY KEY, line INTEGER, shown INTEGER, changed_at INTEGER, stale INTEGER, settled TEXT, answer INTEGER
);

-- The answers that a run put into the output, and those that they replaced. Run 0 stands for `apply` and `undo`.
-- Without `is_news`, the two attempts say the same.
CREATE TABLE changes (
    run INTEGER, row INTEGER, before INTEGER, after INTEGER, is_news INTEGER, at REAL, PRIMARY KEY (run, row, after)
) WITHOUT ROWID;

-- What `fill` wrote for the row with that key, into the input rows with that id or group.
CREATE TABLE filled (key TEXT PRIMARY KEY, product TEXT, cells BLOB);
CREATE INDEX filled_by_product ON filled (product);

-- Our batches at a provider, and their requests that have no attempt yet. See facts/batch.py.
CREATE TABLE batches (token TEXT PRIMARY KEY, batch BLOB);
CREATE TABLE batch_lines (
    token TEXT, number INTEGER, request INTEGER, row INTEGER, private INTEGER, held_usd REAL, held_tokens INTEGER,
    line BLOB, PRIMARY KEY (token, number)
) WITHOUT ROWID;
CREATE INDEX batch_lines_by_request ON batch_lines (request);
