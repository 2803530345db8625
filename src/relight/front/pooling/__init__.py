"""The front of a pooling model: from texts to records, and from the vectors of engines to results.

Such a model has a `PoolerSpec`, which the front reads from the checkpoint, and a `Pooler` in place of its LM head.

- A pooled prompt is a record that asks for no tokens and finishes with a vector, so the dispatcher, the scheduler and
  recovery treat it as any other. `PoolingRunner` runs the head where `Runner` would sample. The front cuts the vector
  and applies the activation, so no engine knows a request's `PoolingParams`.
- An encoder's sequence is one chunk, and its cache is `NoCache`.
- A decoder's prompt is cut into chunks as usual. A mean is carried from chunk to chunk in the sequence's row, and
  summed in order. Such a sequence takes no cached blocks, since the cache has no hidden states.
- Texts are tokenized together, without special tokens. `PoolingTokenizer` then cuts each, and adds those around it.
"""
