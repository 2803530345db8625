"""Finds a checkpoint, and reads its configs into the plain data from which an engine builds the model."""
