"""Reduces a model that has no memory yet to one rank's shard. The families know nothing of this.

A quantization group that straddles ranks becomes smaller groups with the same scale. With act-order, an MLP's
intermediate features are loaded in the order of their groups, and attention's output is gathered first.
"""
