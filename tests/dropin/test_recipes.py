"""The lines of vLLM's recipes start with a small model swapped in, or are refused by name."""

import functools
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoTokenizer

from relight import StartupError
from tests.dropin.commands import checked
from tests.support.checkpoints import VOCAB, byte_level_tokenizer
from tests.support.families import save_variant
from tests.support.heads import add_mtp, add_tensors, edit_text_config, save_assistant, save_dflash
from tests.support.pictures import data_url, image_part
from tests.support.processes import RELIGHT, Server, run
from tests.support.quantized import FORMATS, MATRIX, Awq, Fp8, Gptq, quantized_copy
from tests.support.vision import draw, save_vision_variant

POSITIONS = 262144
TOWER_POSITIONS = {"gemma4": {"position_embedding_size": 10240}}  # as published, since a line raises max_soft_tokens
PACKED = {"fp8": FORMATS["fp8-tensor"], "awq": Awq(), "gptq": Gptq(), "w8a8": FORMATS["w8a8"]}
PACKED |= {"nvfp4": FORMATS["modelopt-nvfp4"], "modelopt-fp8": FORMATS["modelopt-fp8"]}
PACKED |= {"w4a16": FORMATS["w4a16"], "compressed-fp8": Fp8("compressed-tensors")}
GPT_OSS_IN_MXFP4 = Path(__file__).parents[1] / "models/exports/gpt-oss"


class Recipe(NamedTuple):
    variables: tuple[tuple[str, str], ...]
    flags: tuple[str, ...]
    files: tuple[tuple[str, str], ...]
    variant: str
    tower: bool | None
    weights: str | None
    refused: str | None
    head: str | None

    def write_files(self, folder):
        for name, text in self.files:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)


def read_recipes():
    """Return each line under its model's name and its place in the file."""
    recipes = {}
    for index, entry in enumerate(tomllib.loads((Path(__file__).parent / "recipes.toml").read_text())["recipe"]):
        before, _, after = entry["line"].partition("vllm serve ")
        variables = tuple(tuple(word.split("=", 1)) for word in shlex.split(before))
        model, *flags = shlex.split(after)
        files = tuple(entry.get("files", {}).items())
        settings = map(entry.get, ("variant", "tower", "weights", "refused", "head"))
        recipe = Recipe(variables, tuple(flags), files, *settings)
        recipes[f"{index}-{model.split('/')[-1]}"] = recipe
    return recipes


RECIPES = read_recipes()
DISTINCT = {recipe: name for name, recipe in RECIPES.items()}  # Lines that differ only in the model's size are one.


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_line_passes_the_checks_or_is_refused_by_name(recipe, tmp_path, monkeypatch):
    for name, value in recipe.variables:
        monkeypatch.setenv(name, value)
    (tmp_path / "config.json").write_text("{}")
    recipe.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    if recipe.refused:
        with pytest.raises(StartupError, match=recipe.refused):
            checked(recipe.flags, tmp_path)
    else:
        notices = checked(recipe.flags, tmp_path).notices
        assert [notice for notice in notices if " safe to drop: " not in notice] == []


def pack_text_model(source, folder, format):
    """Quantize all but the vision tower, as the published checkpoints do."""

    def choose(module):
        return MATRIX.fullmatch(f"{module}.weight") and not re.search("vision|visual|audio", module) and format

    packed, _, _ = quantized_copy(source, folder, format, choose=choose)
    shutil.copytree(source, packed, ignore=lambda *_: ["config.json", "model.safetensors"], dirs_exist_ok=True)
    return packed


def save_gpt_oss_in_mxfp4(folder):
    """Save the exported checkpoint, with a vocabulary that is large enough for a tokenizer."""
    for name in "config.json", "model.safetensors":
        shutil.copy(GPT_OSS_IN_MXFP4 / name, folder)
    embeddings = torch.randn(2, VOCAB, 32, generator=torch.manual_seed(0)).bfloat16()
    add_tensors(folder, {"model.embed_tokens.weight": embeddings[0], "lm_head.weight": embeddings[1]})
    edit_text_config(folder, vocab_size=VOCAB)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    @functools.cache
    def make(variant, tower, weights):
        folder = tmp_path_factory.mktemp("recipe")
        if weights in PACKED:
            return pack_text_model(make(variant, tower, None), folder, PACKED[weights])
        if weights == "mxfp4":
            save_gpt_oss_in_mxfp4(folder)
        elif tower:
            save_vision_variant(folder, variant, tower=TOWER_POSITIONS.get(variant, ()))
        else:
            save_variant(folder, variant)
        if variant.startswith(("qwen3.5", "qwen3-next")):
            add_mtp(folder, variant)
        edit_text_config(folder, max_position_embeddings=POSITIONS)
        tokenizer = AutoTokenizer.from_pretrained(folder) if tower else byte_level_tokenizer()
        tokenizer.add_tokens(["no", "yes"])  # a reranker's line names these
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.mark.slow
@pytest.mark.parametrize("recipe", DISTINCT, ids=DISTINCT.values())
def test_a_line_starts_a_server_or_is_refused_by_name(recipe, stand_in, tmp_path):
    model, flags = stand_in(recipe.variant, recipe.tower, recipe.weights), recipe.flags
    recipe.write_files(tmp_path)
    if recipe.head:
        is_assistant = recipe.head == "assistant"
        head = save_assistant(tmp_path, recipe.variant) if is_assistant else save_dflash(tmp_path, model, version=2)
        flags = [re.sub(r'"model":"[^"]+"', f'"model":"{head}"', flag) for flag in flags]
    # The last flags keep the server on loopback and off the GPU.
    command = [*RELIGHT, "serve", model, *flags, "--host=127.0.0.1", "--port=0", "--device=cpu"]
    if recipe.refused:
        status, _, log = run(command, cwd=tmp_path, env=dict(recipe.variables))
        assert status == 1
        assert log.splitlines()[-1].startswith("relight: error: ")
        assert recipe.refused in log.splitlines()[-1]
        return
    with Server(command=command, cwd=tmp_path, env=dict(recipe.variables)) as server:
        if "pooling" in flags:
            assert len(server.post("/score", queries="a", documents=["b", "c"])["data"]) == 2
            return
        assert server.chat(max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        if recipe.tower and "--language-model-only" not in flags:
            picture = image_part(data_url(draw(40, 40)))
            assert server.chat([picture], max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert "--speculative-config" not in flags or "drafts of up to" in server.log
        for name, _ in recipe.variables:
            assert server.log.count(name) == 1
