"""An engine of several processes. Rank 0 schedules and samples; the others run their shards as it orders."""
