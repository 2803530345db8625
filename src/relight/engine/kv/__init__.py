"""The KV cache: which blocks each sequence holds, and the memory behind them.

Layers with the same kind of cache form a *group*, and a sequence has a list of blocks in each. A *block* holds
`block_size` tokens in every layer of one group, and is made of *pages*, which are all equal. Its *key* is the hash of
its tokens and images and of all before them, and it is *published* once that key finds it. The *host tier*, which
`--swap-space` sizes, has copies of evicted blocks.

- Each group has a `CachePolicy`. `FullAttention` holds every block, and takes a prompt's all at once. `SlidingWindow`
  holds those that the window and the current chunk reach. `LaggingAttention`, a draft model's, never limits a hit.
- A hit is the last position from which every group can resume. All groups use the same keys.
- One `BlockPool` serves all groups, so memory moves between them with the load, and nobody sets a ratio.
- A block that a window has left behind stays findable. Near a *resume point*, such as the end of a prompt or of a
  shared prefix, it is evicted in its turn. Otherwise it is *spare* and goes first, so that a long prompt does not push
  the other prefixes out.
- A reset changes a salt that the front puts into every key, so nothing earlier is found in any tier or by any engine.
  Evicting the idle blocks (`Forget`) only frees their memory.

To add a kind of cache:

1. Describe it beside `Paged` in `core/model.py`, and have a family's `FamilyConfig.layer` return it.
2. Write a class with the methods of `CachePolicy` in `policies`, and choose it in `layout`. The scheduler, the host
   tier, the hand-over and the planner count by group, and need not know of it. A cache that does not grow by blocks
   needs a subclass of `KVCacheManager`, as in `hybrid`.
3. Add it to `MIXED_GROUPS` in `tests/support/simulation.py`, and run `pytest
   tests/engine/test_{scheduler,handover_books,layout}.py`.
"""
