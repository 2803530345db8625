"""Plain data that the front and the engine share. Nothing here imports torch."""
