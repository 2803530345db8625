"""Speculative decoding, as the scheduler sees it: who drafts, how many tokens, and which of them are kept.

A *round* is a step with drafts. The scheduler knows only `Speculation`: `Rounds` asks a `Proposer` for drafts, and
lengthens a sequence's next decode by them. The tokens that stand are committed one at a time, as if each had had its
own step. On the device, a round is the model's pass, which takes the decodes' graphs; the sampler; the *verdict*, a
kernel that counts each sequence's rejected drafts; and the drafter's passes, which leave the next drafts there.

Rounds overlap like plain steps. The next is scheduled as if all drafts in flight stand, and `Chunk.slack` says how far
it may move back.

- `Alternatives` lets the device correct the inputs by the verdict.
- Once the model's pass is queued, the host waits for the step before, and *settles* the chunks. So the sampler knows
  every position and draft, and penalties and grammars need no form on the device.
- Only the tokens up to `Chunk.known_end` are certain, so only they are published or become a recurrent state.
- A wrong draft's KV may not be finite, so an error counts only once it has come without drafts.

To the cache, a draft head's layers are the model's last (`ModelSpec.cache_layers`). The model's own pass fills them,
since nobody keeps the hidden states that they follow from. MTP's keys and values for one hidden state depend on the
next token, which a block's key would not cover, so they lie one position later. A sequence that resumes then needs the
hidden state before its first token, which is kept in the recurrent state and its tail.

To add a drafter:

1. For one on the host, subclass `Proposer` as `ngram` does, and make it in `_make_rounds` in
   `engine/startup/scheduling.py`. Give it a value of `--speculative-model` in `core/options.py` and `dropin/table.py`.
2. For a draft head, subclass `DraftHead` in `models/heads`, and enter it in `HEADS` in `models/__init__.py` and in
   `tests/support/heads.py`. If its passes are of a new kind, describe them in `passes`.
3. Add it to the kinds of drafting in `tests/support/features.py`, and run `pytest -m ''
   tests/engine/test_{drafting,rounds,heads_undisturbed}.py`.
"""
