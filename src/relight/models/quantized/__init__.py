"""Quantized weights. They are given to a model's linear layers from outside, so no family knows of them."""
