"""Model families: one short file each, over shared layers. This file imports no torch, so the front may read it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from relight.models.layers import CausalLM

# A checkpoint's `architectures` entry, and the module and class that run it.
FAMILIES = {
    "LlamaForCausalLM": ("llama", "Llama"),
}


def family_class(architecture: str) -> "type[CausalLM]":
    module, name = FAMILIES[architecture]
    found: type[CausalLM] = getattr(import_module(f"relight.models.{module}"), name)
    return found
