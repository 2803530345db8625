"""Quantized weights. They are given to a model's linear layers from outside, so no family knows of them.

A new format whose weights are 4- or 8-bit integers, FP8 or FP4 needs its rules and a reader, and no kernel:

1. `front/checkpoint/quantization` turns a `quantization_config` into rules, which give a module's name a `Scheme`.
   `storage` applies them to a model that has no memory yet.
2. `formats` reads one stored matrix into codes, scales and zeros. `parameters` holds those in one of the three forms of
   `ops/weights.py`, which the kernels take.
3. Add to the tests a tiny checkpoint that the format's own library packed.
"""
