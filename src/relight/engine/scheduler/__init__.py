"""Decides what each step computes. Nothing here imports torch.

A running sequence has a *row*, which is its index in the runner's tables. One stay in a row is a *placement*. A step is
*in flight* from its launch to its commit.

The engine knows only `Scheduler`. Its `Admitter` has the sequences that wait, `Running` has the others, and
`StepBuilder` divides a step's tokens among them.
"""
