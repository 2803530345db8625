"""Decides from what a model does, never from its name, whether the fallback runs it correctly, and plans how."""
