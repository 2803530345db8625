"""The engine process: it turns records into tokens, and holds nothing that a record cannot rebuild."""
