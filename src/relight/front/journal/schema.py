"""The journal's tables. Every later release must open them, so a change needs a new `VERSION` and a migration."""

VERSION = 1
APPLICATION_ID = int.from_bytes(b"RLJN")
OBJECT_BYTES = 512  # what an object counts for before it has any content

# Each column named `data` or `request` holds what `values.pack` returns.
SCHEMA = f"""
CREATE TABLE meta (name TEXT PRIMARY KEY, data BLOB NOT NULL);

-- What a user can name: a file, a batch, a response, or a call of `generate`.
CREATE TABLE objects (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    owner TEXT NOT NULL,
    is_finished INTEGER NOT NULL,
    expires_at INTEGER,
    size INTEGER NOT NULL,
    data BLOB NOT NULL
);
CREATE INDEX objects_by_owner ON objects (owner, kind, is_finished);
CREATE INDEX objects_by_expiry ON objects (is_finished, expires_at);

-- An object's content: the pieces of a file, or the events of a response.
CREATE TABLE parts (
    object INTEGER NOT NULL REFERENCES objects ON DELETE CASCADE,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (object, number)
);

-- The requests of an object that have no result yet. They run in the order of `rank`.
CREATE TABLE entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    object INTEGER NOT NULL REFERENCES objects ON DELETE CASCADE,
    number INTEGER NOT NULL,
    custom_id TEXT,
    rank BLOB NOT NULL,
    is_active INTEGER NOT NULL DEFAULT 0,
    deaths INTEGER NOT NULL DEFAULT 0,
    request BLOB NOT NULL
);
CREATE UNIQUE INDEX entries_by_custom_id ON entries (object, custom_id);
CREATE INDEX entries_by_rank ON entries (object, rank);
CREATE INDEX active_entries ON entries (is_active) WHERE is_active;

-- The records of an entry, and then their tokens in groups.
CREATE TABLE trails (
    entry INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (entry, number)
);

-- The files that batches have yet to read to their ends.
CREATE TABLE readers (batch INTEGER PRIMARY KEY REFERENCES objects ON DELETE CASCADE, file INTEGER NOT NULL);

-- The items of stored responses. A key is the hash of an item and of all before it, so conversations share links.
CREATE TABLE links (key BLOB PRIMARY KEY, previous BLOB, owner TEXT NOT NULL, data BLOB NOT NULL);
CREATE INDEX links_by_previous ON links (previous);

-- The links that a response needs. Those of its output have the id of their item.
CREATE TABLE holds (object INTEGER NOT NULL REFERENCES objects ON DELETE CASCADE, link BLOB NOT NULL, item_id TEXT);
CREATE INDEX holds_by_object ON holds (object);
CREATE INDEX holds_by_link ON holds (link);
CREATE INDEX holds_by_item ON holds (item_id);

-- The bytes that each owner has stored. The triggers below keep them, and `objects.size`, true.
CREATE TABLE usage (owner TEXT PRIMARY KEY, size INTEGER NOT NULL);

CREATE TRIGGER object_added AFTER INSERT ON objects BEGIN
    INSERT INTO usage VALUES (NEW.owner, NEW.size) ON CONFLICT (owner) DO UPDATE SET size = size + NEW.size;
END;
CREATE TRIGGER object_resized AFTER UPDATE OF size ON objects BEGIN
    UPDATE usage SET size = size + NEW.size - OLD.size WHERE owner = NEW.owner;
END;
CREATE TRIGGER object_deleted AFTER DELETE ON objects BEGIN
    UPDATE usage SET size = size - OLD.size WHERE owner = OLD.owner;
END;
CREATE TRIGGER part_added AFTER INSERT ON parts BEGIN
    UPDATE objects SET size = size + length(NEW.data) WHERE id = NEW.object;
END;
CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
    UPDATE objects SET size = size + length(NEW.request) WHERE id = NEW.object;
END;
CREATE TRIGGER entry_deleted AFTER DELETE ON entries BEGIN
    UPDATE objects SET size = size - length(OLD.request) WHERE id = OLD.object;
END;
CREATE TRIGGER link_added AFTER INSERT ON links BEGIN
    UPDATE usage SET size = size + length(NEW.data) WHERE owner = NEW.owner;
END;
CREATE TRIGGER link_deleted AFTER DELETE ON links BEGIN
    UPDATE usage SET size = size - length(OLD.data) WHERE owner = OLD.owner;
END;

PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
"""
