"""Which layouts are simulated, and at which rates."""
