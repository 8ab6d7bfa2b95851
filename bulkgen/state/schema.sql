-- Format 3 of the journal. The journal stores facts, and `decide` interprets them.
--
-- The names of tables and columns are part of the format, so some differ from the names that the code uses for them.
-- A missing value is usually 0 or '' rather than NULL, because Python binds NULL slowly.
-- The types that the comments name are in records.py, and compression.py describes how a record is compressed.

-- `memory` is what the job remembers between runs. Its only row holds the `JobState`, as JSON.
CREATE TABLE memory (one INTEGER PRIMARY KEY CHECK (one = 1), value BLOB);
-- `recipes` are request templates. Each row holds a `RequestTemplate`, as JSON. In other tables, a `recipe` column
-- holds the name of one.
CREATE TABLE recipes (name TEXT PRIMARY KEY, recipe BLOB);
-- Each row holds a `Run`, as JSON.
CREATE TABLE runs (number INTEGER PRIMARY KEY, run BLOB);
-- Each row holds a zstd dictionary. `subject` names the kind of record that it was trained on.
CREATE TABLE dictionaries (number INTEGER PRIMARY KEY, subject TEXT, content BLOB);

-- `body` is a compressed `Request`. It is NULL after pruning, and for a request that was restored from an output.
CREATE TABLE requests (number INTEGER PRIMARY KEY, hash TEXT, body BLOB);

-- `openings` are the attempts in flight. Each is stored before it is sent, as the `Attempt` that will be true if no
-- reply ever arrives. It then moves to `attempts`, either with its reply or as it is.
CREATE TABLE openings (number INTEGER PRIMARY KEY, request INTEGER, record BLOB);
-- These attempts have finished. `record` is a compressed `Attempt`, and the other columns are its `AttemptSummary`.
-- Only `prune` changes a row, by dropping its text.
--   `offers`       is the kind of reply: NO_CONTENT, ANSWER, TOOL_CALLS, EDIT or JUDGEMENT.
--   `cut_off`      is 1 if the reply was truncated.
--   `substituted`  is 1 if the reply came from a fallback model.
CREATE TABLE attempts (
    number INTEGER PRIMARY KEY, request INTEGER, offers INTEGER, cut_off INTEGER, substituted INTEGER,
    disallowed INTEGER, needs_verdict INTEGER, preview_run INTEGER, max_tokens INTEGER, private INTEGER,
    escalated INTEGER DEFAULT 0, record BLOB
);
CREATE INDEX attempts_by_request ON attempts (request);
-- Several rows may share a request. A private attempt, such as a repair or an editor's text, is visible only to the
-- rows that claim it here.
CREATE TABLE claims (row INTEGER, attempt INTEGER, PRIMARY KEY (row, attempt)) WITHOUT ROWID;
-- Each row holds the result of a tool call. `place` is the index of the call in the attempt's reply.
CREATE TABLE tool_results (attempt INTEGER, place INTEGER, result TEXT, PRIMARY KEY (attempt, place));

-- Each row is a `Verdict`, with its text compressed. Verdicts are only appended. If `row` is 0, the verdict applies to
-- every row that links to the request.
--   `says`      is the kind of verdict, such as PASSED or GAVE_UP.
--   `rules`     is the fingerprint of the rules under which a run gave up. See `Rules.failure_fingerprint`.
--   `problems`  is a list of `Problem`, as JSON, or '' if there are none.
CREATE TABLE verdicts (
    number INTEGER PRIMARY KEY, row INTEGER, request INTEGER, attempt INTEGER, says TEXT, run INTEGER,
    preview_run INTEGER, code TEXT, message TEXT, rules TEXT, text BLOB, problems TEXT DEFAULT '',
    judge_key TEXT DEFAULT ''
);
CREATE INDEX verdicts_by_request ON verdicts (request, row);
CREATE INDEX judgements_by_key ON verdicts (judge_key, row, request) WHERE says = 'judged';

-- This holds every row that the input has ever had, as the `ScannedRow` that was last seen. A row that has been removed
-- from the input has position 0, and the time of its removal in `left_at`.
--   `set_aside`  is the reason why the row is excluded from sending, or '' if it is not.
--   `cells`      is a digest of the input cells that the row's request was rendered from.
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, position INTEGER, id TEXT, key TEXT, hash TEXT, set_aside TEXT, problem TEXT,
    max_tokens INTEGER, kept_hashes TEXT, cells BLOB, left_at REAL, source TEXT DEFAULT '',
    replaced_sources TEXT DEFAULT ''
);
CREATE UNIQUE INDEX rows_by_key ON rows (key);
CREATE INDEX rows_by_cells ON rows (cells);

-- A row links to every request that it has had. `run` is the last run that wanted the request answered for the row.
-- `shared_with` is the id of another row that links to the same request and reports its cost.
-- `source` is the row's source when it last had the request, or '' if that is not known.
CREATE TABLE links (
    row INTEGER, request INTEGER, run INTEGER, recipe TEXT, shared_with TEXT DEFAULT '', source TEXT DEFAULT '',
    PRIMARY KEY (row, request)
) WITHOUT ROWID;

-- `lines` are the rows of the output. Each records what was last written for one row.
--   `line`     is the row's position in the output.
--   `shown`    is the attempt whose text is in the `content` column.
--   `answer`   is the attempt whose text is the draft or, if there is no draft, the same as `shown`.
--   `settled`  is the status of a clean row, and '' for a dirty one. A row is clean if it was written as ok or skipped
--              and nothing has changed for it since. A clean row is copied and not recomputed. See `mark_dirty`.
CREATE TABLE lines (
    row INTEGER PRIMARY KEY, line INTEGER, shown INTEGER, changed_at INTEGER, stale INTEGER, settled TEXT, answer INTEGER
);

-- Each row records that a run replaced the answer `before` with the answer `after` in the output. Run 0 stands for
-- a write of the output that belongs to no run.
--   `is_news`  is 1 if the text changed, and 0 if the two attempts have the same text.
CREATE TABLE changes (
    run INTEGER, row INTEGER, before INTEGER, after INTEGER, is_news INTEGER, at REAL, PRIMARY KEY (run, row, after)
) WITHOUT ROWID;

-- `cells` is a list of `FilledCell`, as JSON. It records what `fill` wrote for the row with this key, into the input
-- rows with its base id.
--   `product`  is that base id: the input rows' id, or their value of `group`.
CREATE TABLE filled (key TEXT PRIMARY KEY, product TEXT, cells BLOB);
CREATE INDEX filled_by_product ON filled (product);

-- `cells` has the values in which the input rows of a group differ, as a JSON list for each column. `product` is their
-- value of `group`. Only the report reads this table, and every scan of the input replaces its contents.
CREATE TABLE variants (product TEXT PRIMARY KEY, cells TEXT);

-- These hold each `SentBatch`, and each `BatchLine` that has no attempt yet, as JSON. See batches.py.
CREATE TABLE batches (token TEXT PRIMARY KEY, batch BLOB);
CREATE TABLE batch_lines (
    token TEXT, number INTEGER, request INTEGER, row INTEGER, private INTEGER, held_usd REAL, held_tokens INTEGER,
    line BLOB, judge_key TEXT DEFAULT '', pack_position INTEGER DEFAULT 0,
    PRIMARY KEY (token, number, pack_position)
) WITHOUT ROWID;
CREATE INDEX batch_lines_by_request ON batch_lines (request);
CREATE INDEX batch_lines_by_verdict ON batch_lines (judge_key) WHERE judge_key != '';
