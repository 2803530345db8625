"""Fills a model's parameters: from a checkpoint, or with random numbers."""
