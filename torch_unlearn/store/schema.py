"""The tables of a ledger. docs/checkpoints.md says what each holds."""

APPLICATION = 0x554E4C52
VERSION = 2

TABLES = (
    """CREATE TABLE requests (
        number INTEGER PRIMARY KEY, stamp TEXT NOT NULL, scope TEXT NOT NULL, selection TEXT NOT NULL,
        time TEXT NOT NULL, action TEXT NOT NULL, counts TEXT NOT NULL, done TEXT)""",
    "CREATE INDEX unfinished ON requests (number) WHERE done IS NULL",
    "CREATE TABLE marks (request INTEGER NOT NULL, scope TEXT NOT NULL, marks BLOB NOT NULL)",
    "CREATE INDEX marks_by_request ON marks (request)",
    "CREATE TABLE tickets (request INTEGER NOT NULL, reference TEXT NOT NULL, causes BLOB NOT NULL)",
    """CREATE TABLE holders (
        request INTEGER NOT NULL, path TEXT NOT NULL, causes BLOB NOT NULL, became TEXT, time TEXT)""",
    "CREATE INDEX open_holders ON holders (path) WHERE became IS NULL",
    "CREATE TABLE scopes (id TEXT PRIMARY KEY, name TEXT NOT NULL, positional INTEGER NOT NULL, layout BLOB)",
    """CREATE TABLE links (
        scope TEXT NOT NULL, other TEXT NOT NULL, ids INTEGER NOT NULL, subjects INTEGER NOT NULL,
        overlaps INTEGER NOT NULL, PRIMARY KEY (scope, other))""",
    """CREATE TABLE cores (
        key TEXT PRIMARY KEY, scope TEXT NOT NULL, selection TEXT NOT NULL, size INTEGER NOT NULL,
        selected INTEGER NOT NULL, digests BLOB NOT NULL)""",
    "CREATE TABLE checked (core TEXT PRIMARY KEY, request INTEGER NOT NULL)",
    """CREATE TABLE files (
        path TEXT NOT NULL, absolute TEXT NOT NULL, signature TEXT NOT NULL, run TEXT NOT NULL,
        generation INTEGER NOT NULL, core TEXT NOT NULL, kind TEXT NOT NULL, is_top_k INTEGER NOT NULL,
        weights_only INTEGER NOT NULL, is_copy INTEGER NOT NULL, PRIMARY KEY (path, signature))""",
    """CREATE TABLE runs (
        id TEXT PRIMARY KEY, generation INTEGER NOT NULL, root TEXT NOT NULL, classes BLOB NOT NULL)""",
    "CREATE TABLE trained (digest INTEGER PRIMARY KEY)",
    "CREATE TABLE unnoted (signature TEXT PRIMARY KEY)",
    "CREATE TABLE documents (path TEXT PRIMARY KEY, run TEXT NOT NULL, scope TEXT NOT NULL)",
    "CREATE TABLE data_folders (digest INTEGER PRIMARY KEY)",
)
