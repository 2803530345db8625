"""The configs of published models, from the folder that `RELIGHT_TEST_REAL` names."""

import os
from pathlib import Path

import pytest

from relight.models.layers.linear import Linear

REAL = os.environ.get("RELIGHT_TEST_REAL")
needs_published = pytest.mark.skipif(not REAL, reason="RELIGHT_TEST_REAL names no folder of published files")


def folder_of(name):
    return Path(REAL, "configs", name)


def stored_names(model):
    """Yield the name of each tensor that the loader asks for."""
    for path, module in model.named_modules():
        if isinstance(module, Linear):
            kinds = [name for name, _ in module.named_parameters(recurse=False)]
            yield from (f"{name}.{kind}" for name in module.stored_modules(path) for kind in kinds)
        else:
            yield from (name for name, _ in module.named_parameters(path, recurse=False))
