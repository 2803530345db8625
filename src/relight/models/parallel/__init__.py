"""Reduces a model that has no memory yet to one rank's shard. The families know nothing of this."""
