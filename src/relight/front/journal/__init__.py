"""The journal: work that the user asked to be kept, in SQLite, so that it outlives the front."""
