"""Connects the ranks of an engine. Rank 0 schedules and samples; the workers run their shards at its commands.

- Rank 0 alone has sequences, and any draft model. It sends each `Worker` a step's copies and input arrays (`RunStep`),
  and every rank runs the same `ShardRunner`. A process learns its rank, role and addresses from a `Seat`.
- Rank 0 belongs to the last pipeline stage, so hidden states flow one way. It sends a step to the earlier stages when
  it schedules it, and computes its own part once the steps before are committed.
- The only collectives are `all_reduce`, `broadcast` and `all_gather`. Each rank measures its memory before the ranks
  connect, with collectives that do nothing, and keepers never connect. The ranks then agree on the smallest cache,
  through the front.
"""
