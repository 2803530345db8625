"""The lines of vLLM's recipes start with a small model swapped in, or are refused by name."""

import functools
import json
import shlex
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from relight import StartupError
from tests.dropin.commands import checked
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.families import save_variant
from tests.support.processes import RELIGHT, Server, run
from tests.support.quantized import FORMATS, Awq, Gptq, quantized_copy

POSITIONS = 262144
PACKED = {"fp8": FORMATS["fp8-tensor"], "awq": Awq(), "gptq": Gptq(), "w8a8": FORMATS["w8a8"]}
PACKED |= {"nvfp4": FORMATS["modelopt-nvfp4"], "modelopt-fp8": FORMATS["modelopt-fp8"]}


class Recipe(NamedTuple):
    variables: tuple[tuple[str, str], ...]
    flags: tuple[str, ...]
    variant: str
    weights: str | None
    refused: str | None


def read_recipes():
    """Return each line under its model's name and its place in the file."""
    recipes = {}
    for index, entry in enumerate(tomllib.loads((Path(__file__).parent / "recipes.toml").read_text())["recipe"]):
        before, _, after = entry["line"].partition("vllm serve ")
        variables = tuple(tuple(word.split("=", 1)) for word in shlex.split(before))
        model, *flags = shlex.split(after)
        recipe = Recipe(variables, tuple(flags), entry["variant"], entry.get("weights"), entry.get("refused"))
        recipes[f"{index}-{model.split('/')[-1]}"] = recipe
    return recipes


RECIPES = read_recipes()
DISTINCT = {recipe: name for name, recipe in RECIPES.items()}  # Lines that differ only in the model's size are one.


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_line_passes_the_checks_or_is_refused_by_name(recipe, tmp_path, monkeypatch):
    for name, value in recipe.variables:
        monkeypatch.setenv(name, value)
    (tmp_path / "config.json").write_text("{}")
    if recipe.refused:
        with pytest.raises(StartupError, match=recipe.refused):
            checked(recipe.flags, tmp_path)
    else:
        notices = checked(recipe.flags, tmp_path).notices
        assert [notice for notice in notices if " safe to drop: " not in notice] == []


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    @functools.cache
    def make(variant, weights):
        folder = tmp_path_factory.mktemp("recipe")
        if weights is None:
            config = json.loads((save_variant(folder, variant) / "config.json").read_text())
            config.get("text_config", config)["max_position_embeddings"] = POSITIONS
            (folder / "config.json").write_text(json.dumps(config))
        else:
            folder, _, _ = quantized_copy(make(variant, None), folder, PACKED[weights])
        byte_level_tokenizer().save_pretrained(folder)
        return folder

    return make


@pytest.mark.slow
@pytest.mark.parametrize("recipe", DISTINCT, ids=DISTINCT.values())
def test_a_line_starts_a_server_or_is_refused_by_name(recipe, stand_in):
    model = stand_in(recipe.variant, recipe.weights)
    # The last flags keep the server on loopback and off the GPU.
    command = [*RELIGHT, "serve", model, *recipe.flags, "--host=127.0.0.1", "--port=0", "--device=cpu"]
    if recipe.refused:
        status, _, log = run(command, env=dict(recipe.variables))
        assert status == 1
        assert log.splitlines()[-1].startswith("relight: error: ")
        assert recipe.refused in log.splitlines()[-1]
        return
    with Server(command=command, env=dict(recipe.variables)) as server:
        assert server.chat(max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        for name, _ in recipe.variables:
            assert server.log.count(name) == 1
