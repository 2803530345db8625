"""Connects the ranks of an engine. Rank 0 schedules and samples; the workers run their shards at its commands."""
