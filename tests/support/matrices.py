"""Random matrices in each form that the device holds."""

import torch

from relight.ops.weights import Fp8Weight, IntWeight, pack_codes, to_fp8

INTEGERS = {  # bits and group
    "int4": (4, 128),
    "int4 by 32": (4, 32),
    "int4 by 24": (4, 24),
    "int4 by 50": (4, 50),
    "int4 by line": (4, 2**20),
    "int4 ordered": (4, 64),
    "int8": (8, 128),
    "int8 by 32": (8, 32),
}
FLOATS = {  # group, and whether the activations are in 8 bits
    "fp8": (2**20, True),
    "fp8 blocks": (128, True),
    "fp8 weights": (2**20, False),
    "fp8 weights by 32": (32, False),
}


def random_matrix(form, lines, depth, dtype, device, experts=()):
    """Its products with unit normal inputs are about unit normal. No two groups have the same scale or zero."""
    if form == "dense":
        return (torch.randn(lines, depth, device=device) * depth**-0.5).to(dtype)
    group = INTEGERS[form][1] if form in INTEGERS else FLOATS[form][0]
    scales = (0.5 + torch.rand(-(-depth // group), lines, device=device)) * depth**-0.5
    if form in FLOATS:
        return Fp8Weight(to_fp8(torch.randn(lines, depth, device=device) * 100), scales / 100, *FLOATS[form])
    bits = INTEGERS[form][0]
    codes = torch.randint(2**bits, (lines, depth), dtype=torch.uint8, device=device)
    steps = torch.stack([scales * 2 / 2**bits, torch.randint_like(scales, 2**bits + 1)], 2).to(dtype)
    order = torch.rand(*experts, depth, device=device).argsort().int() if "ordered" in form else None
    return IntWeight(pack_codes(codes, bits), steps, group, order)
