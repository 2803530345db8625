"""Moves KV from a prefill engine's ranks to a decode engine's, whatever their parallel sizes.

In this *hand-over*, a prefill engine *offers* blocks under a *lease*, and a decode engine *pulls* them. The scheduler
knows it only as `KVConnector`: another engine's cache is one more place where blocks are found. A record says whether
its KV is to be offered, or where it was offered. The front's `DisaggRouter` decides that, and renews the leases.

- `HandOverConnector` keeps track of leases and pulls. A sequence that is being pulled has its row and its blocks and
  sits steps out, so it can be preempted or aborted like any other. Pulls start and are dropped as part of a step, which
  orders them against all else that uses their blocks, on every rank.
- `KVSender` and `KVReceiver` move *segments*: the keys or values of one head in one block. Only the receiver writes,
  and a copy counts only if it matches its checksums, which are all the state that the sender keeps.
"""
