"""Runs transformers' own model for an architecture that has no family file.

A step's tokens go through the model as one sequence with their own positions, and its calls of the attention interface
go to the paged cache. That is right only for a model whose tokens meet nowhere else. `judge` shows that in the front,
without weights, and finds what can be fused. `model` builds what an engine runs, and `loading` fills it by `names`.

The judge's result is plain data: a `ModelSpec`, and a `Fallback` that says which modules to replace. An engine follows
that, and traces nothing. A pass stops where the model calls its head, so that the head scores only the wanted rows.
"""
