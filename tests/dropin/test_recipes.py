"""The lines of vLLM's recipes start with a small model swapped in, or are refused by name."""

import functools
import re
import shlex
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

from relight import StartupError
from tests.dropin.commands import checked
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.families import save_variant
from tests.support.heads import edit_text_config, save_assistant, save_dflash, save_with_mtp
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
    head: str | None


def read_recipes():
    """Return each line under its model's name and its place in the file."""
    recipes = {}
    for index, entry in enumerate(tomllib.loads((Path(__file__).parent / "recipes.toml").read_text())["recipe"]):
        before, _, after = entry["line"].partition("vllm serve ")
        variables = tuple(tuple(word.split("=", 1)) for word in shlex.split(before))
        model, *flags = shlex.split(after)
        recipe = Recipe(variables, tuple(flags), entry["variant"], *map(entry.get, ("weights", "refused", "head")))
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
            save = save_with_mtp if variant.startswith(("qwen3.5", "qwen3-next")) else save_variant
            edit_text_config(save(folder, variant), max_position_embeddings=POSITIONS)
        else:
            folder, _, _ = quantized_copy(make(variant, None), folder, PACKED[weights])
        tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens(["no", "yes"])  # a reranker's line names these
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.mark.slow
@pytest.mark.parametrize("recipe", DISTINCT, ids=DISTINCT.values())
def test_a_line_starts_a_server_or_is_refused_by_name(recipe, stand_in, tmp_path):
    model, flags = stand_in(recipe.variant, recipe.weights), recipe.flags
    if recipe.head:
        is_assistant = recipe.head == "assistant"
        head = save_assistant(tmp_path, recipe.variant) if is_assistant else save_dflash(tmp_path, model, version=2)
        flags = [re.sub(r'"model":"[^"]+"', f'"model":"{head}"', flag) for flag in flags]
    # The last flags keep the server on loopback and off the GPU.
    command = [*RELIGHT, "serve", model, *flags, "--host=127.0.0.1", "--port=0", "--device=cpu"]
    if recipe.refused:
        status, _, log = run(command, env=dict(recipe.variables))
        assert status == 1
        assert log.splitlines()[-1].startswith("relight: error: ")
        assert recipe.refused in log.splitlines()[-1]
        return
    with Server(command=command, env=dict(recipe.variables)) as server:
        if "pooling" in flags:
            assert len(server.post("/score", queries="a", documents=["b", "c"])["data"]) == 2
            return
        assert server.chat(max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert "--speculative-config" not in flags or "drafts of up to" in server.log
        for name, _ in recipe.variables:
            assert server.log.count(name) == 1
