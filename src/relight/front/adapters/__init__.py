"""LoRA adapters in the front: reading and checking them, and knowing them by name.

- An adapter is part of the record, as a hash and a pinned file. The front copies the weights to a file without a name,
  hashes that, and checks every tensor against a model that has no weights. So no engine can fail to load it, and a
  replacement engine finds it in the records. The hash joins the salt of the blocks' keys.
- A *slot* is the room for one adapter on the device, and is one more cache. The scheduler's `AdapterSlots` gives each
  running sequence's adapter a slot, and `LoRASlots.load` fills any that holds something else, on every rank. A sequence
  that finds no slot *claims* one, which then admits no later sequence of equal or lower urgency, and so falls idle.
- No family knows of adapters. `Linear` adds the update after its own GEMM, whatever the weight's format.
- Steps without an adapter pay nothing. They have CUDA graphs of their own, in which a gate stays fused.
"""
