"""LoRA adapters in the front: reading and checking them, and knowing them by name."""
