"""Random weights in each form that the device holds."""

import torch

from relight.ops.weights import Fp8Weight, IntWeight, pack_codes, pack_fp4, to_fp8

INT_FORMS = {  # the bits and the group size
    "int4": (4, 128),
    "int4 by 32": (4, 32),
    "int4 by 24": (4, 24),
    "int4 by 50": (4, 50),
    "int4 by channel": (4, 2**20),
    "int4 ordered": (4, 64),
    "int8": (8, 128),
    "int8 by 32": (8, 32),
}
FP8_FORMS = {  # the group size, and whether the activations are in FP8 too
    "fp8": (2**20, True),
    "fp8 blocks": (128, True),
    "fp8 weights": (2**20, False),
    "fp8 weights by 32": (32, False),
}
FP4_FORMS = {"nvfp4": 16, "mxfp4": 32, "nvfp4 by 4": 4}  # the group size; a rank that starts inside a group has less


def random_weight(form, n, k, dtype, device, experts=()):
    """Make a random [n, k] weight that turns unit normal inputs into outputs that are about unit normal.

    Each group draws its own scale and zero point.
    """
    if form == "dense":
        return (torch.randn(n, k, device=device) * k**-0.5).to(dtype)
    if form in FP4_FORMS:
        return random_fp4_weight(form, n, k, device)
    group_size = INT_FORMS[form][1] if form in INT_FORMS else FP8_FORMS[form][0]
    scales = (0.5 + torch.rand(-(-k // group_size), n, device=device)) * k**-0.5
    if form in FP8_FORMS:
        return Fp8Weight(to_fp8(torch.randn(n, k, device=device) * 100), scales / 100, *FP8_FORMS[form])
    bits = INT_FORMS[form][0]
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=device)
    scale_zeros = torch.stack([scales * 2 / 2**bits, torch.randint_like(scales, 2**bits + 1)], 2).to(dtype)
    order = torch.rand(*experts, k, device=device).argsort().int() if "ordered" in form else None
    return IntWeight(pack_codes(codes, bits), scale_zeros, group_size, order)


def random_fp4_weight(form, n, k, device):
    codes, group_size = torch.randint(16, (n, k), dtype=torch.uint8, device=device), FP4_FORMS[form]
    exponents = 4 * torch.rand(n, -(-k // group_size), device=device)
    scales = exponents.floor().exp2() if form == "mxfp4" else to_fp8(exponents.exp2()).float()
    return pack_fp4(codes, scales, group_size, (0.5 + torch.rand(n, device=device)) * k**-0.5 / 16)
