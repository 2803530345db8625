"""Checkpoints with any set of the features that belong to a model, and the plain path for each."""

import functools
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

from relight import LLM, LoRARequest, SamplingParams
from tests.support.checkpoints import REASONING_TEMPLATE, byte_level_tokenizer, edited_copy, ids
from tests.support.families import hybrid, save_variant
from tests.support.heads import add_tensors, edit_text_config, mtp_tensors, save_dflash
from tests.support.oracle import NEAR_TIE, GeneratingOracle
from tests.support.quantized import FORMATS, MATRIX, quantized_copy
from tests.support.samplings import blurred_copy
from tests.support.vision import IMAGE, VISION_VARIANTS, VisionOracle, draw, save_vision_variant

POSITIONS, NATIVE, RANK = 192, 48, 4
PLAIN = {"device": "cpu", "enable_prefix_caching": False, "kv_cache_tokens": 8192, "max_num_batched_tokens": 2048}
PLAIN |= {"chat_template": REASONING_TEMPLATE, "num_speculative_tokens": 0}
SCALED = {"rope_theta": 1e4, "factor": 4.0}
LONG_FACTORS = {"short_factor": [1.0] * 8, "long_factor": [1.0 + 0.5 * index for index in range(8)]}
TRAINED = SCALED | {"original_max_position_embeddings": NATIVE}
# A state is no larger than a block or two, so that a tiny cache runs several sequences, and has to preempt them.
SMALL_STATES = hybrid("FLF", 2, 2, 16, 32) | {"hidden_size": 96, "intermediate_size": 160}
PICTURES = [draw(32, 24, seed) for seed in range(2)]
IN_THE_TOWER = re.compile("vis|projector")

# Each has several kinds, of which the seed chooses one.
OF_THE_MODEL = {
    "sliding window": [{"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 21}],
    "RoPE scaling": [
        {"max_position_embeddings": NATIVE, "rope_parameters": SCALED | {"rope_type": "dynamic"}},
        {"rope_parameters": TRAINED | LONG_FACTORS | {"rope_type": "longrope"}},
        {"rope_parameters": TRAINED | {"rope_type": "yarn"}},
    ],
    "recurrent layers": ["qwen3.5"],
    "images": ["qwen3-vl"],  # With a window it is Gemma 3, and with recurrent layers Qwen3.5.
    "quantization": ["gptq-4-act-order", "awq", "w4a16", "compressed-fp8-block", "fp8-at-load"],
}


class Checkpoint(NamedTuple):
    folder: Path
    twin: Path  # has the same values in dense weights
    options: dict
    draft: Path | str  # a draft model, where the family can be one
    heads: list[Path | str]
    placeholder: str | None  # of an image


class Models:
    """The plain path is one process with dense weights, room to spare and a request at a time."""

    def __init__(self, tiny, folders):
        self.new_folder = functools.partial(folders.mktemp, "features")
        self._tiny, self._plain = tiny, {}
        self.save, self.save_adapters = functools.cache(self._save), functools.cache(self._save_adapters)

    def _save(self, *numbers):
        """Each argument is the number of a kind in `OF_THE_MODEL`, or None."""
        pairs = zip(OF_THE_MODEL.values(), numbers, strict=True)
        window, rope, recurrent, images, format = (None if n is None else kinds[n] for kinds, n in pairs)
        root, placeholder = self.new_folder(), None
        if images:
            name = "gemma3" if window else recurrent or images
            dense, placeholder = _save_with_tower(root / "dense", name, rope), VISION_VARIANTS[name][-1].placeholder
        else:
            base, settings = self._tiny, {"max_position_embeddings": POSITIONS} | (window or {}) | (rope or {})
            if recurrent:
                base = save_variant(root / "base", recurrent, **SMALL_STATES)
                byte_level_tokenizer().save_pretrained(base)
                if rope:
                    settings["rope_parameters"] = settings["rope_parameters"] | {"partial_rotary_factor": 0.5}
            dense = edited_copy(base, root / "dense", **settings)
        draft = "ngram" if recurrent or images else blurred_copy(dense, root / "draft")
        heads = [save_dflash(root / f"dflash{version}", dense, version=version) for version in (1, 2)]
        if recurrent:
            add_tensors(dense, mtp_tensors(dense))
            heads = ["mtp"]
        if not format:
            return Checkpoint(dense, dense, {}, draft, heads, placeholder)

        def choose(module):  # DeltaNet's narrow gates stay dense, as in published checkpoints and in FP8 at load
            is_narrow = module.endswith(("in_proj_a", "in_proj_b"))
            return _is_projection(f"{module}.weight") and not is_narrow and FORMATS[format]

        packed, twin, options = quantized_copy(dense, root, FORMATS[format], choose=choose)
        for file in dense.glob("[tp]*.json"):  # the tokenizer's and the image processor's
            shutil.copy(file, packed)
            shutil.copy(file, twin)
        return Checkpoint(packed, twin, options, draft, heads, placeholder)

    def _save_adapters(self, twin):
        """Return two adapters whose updates are the same in other factors, and `twin` with that update merged."""
        root, factors, generator = self.new_folder(), {}, torch.Generator().manual_seed(0)

        def merge(tensors):
            for name, weight in tensors.items():
                if weight.dim() == 2 and _is_projection(name):
                    a = torch.randn(RANK, weight.shape[1], generator=generator) * weight.shape[1] ** -0.5
                    b = torch.randn(len(weight), RANK, generator=generator) * 0.1
                    factors[f"base_model.model.{name.removesuffix('.weight')}"] = a, b
                    weight += b @ a

        merged, requests = edited_copy(twin, root / "merged", tensors=merge), []
        for number in 1, 2:
            (folder := root / str(number)).mkdir()
            (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
            tensors = {f"{module}.lora_A.weight": a * number for module, (a, _) in factors.items()}
            tensors |= {f"{module}.lora_B.weight": b / number for module, (_, b) in factors.items()}
            save_file(tensors, folder / "adapter_model.safetensors")
            requests.append(LoRARequest(folder.name, number, folder))
        return requests, merged

    def plain(self, twin, prompt, params):
        if twin not in self._plain:
            if len(self._plain) == 2:  # a model, and the same with an adapter merged
                self._plain.pop(next(iter(self._plain))).close()
            self._plain[twin] = LLM(twin, **PLAIN)
            _check_against_transformers(self._plain[twin], twin)
        self._plain[twin] = self._plain.pop(twin)
        return self._plain[twin].generate(prompt, params, use_tqdm=False)[0]

    def close(self):
        for llm in self._plain.values():
            llm.close()


def has_tower(folder):
    return (folder / "preprocessor_config.json").exists()


def _is_projection(name):
    return MATRIX.fullmatch(name) and not IN_THE_TOWER.search(name) and not name.startswith("mtp.")


def _save_with_tower(folder, name, rope):
    tower = {"out_hidden_size": 96} if name.startswith("qwen") else {}
    text = SMALL_STATES if name == "qwen3.5" else {"intermediate_size": 160}
    save_vision_variant(folder, name, text=text | {"max_position_embeddings": POSITIONS}, tower=tower)
    if rope:
        stored = json.loads((folder / "config.json").read_text())["text_config"]["rope_parameters"]
        stored.get("full_attention", stored).update(rope["rope_parameters"])
        edit_text_config(folder, rope_parameters=stored)
    return folder


def _check_against_transformers(llm, twin):
    """A feature of the model is on in the plain path too, so that has to be right by another judge."""
    params = SamplingParams(temperature=0, logprobs=0, ignore_eos=True, max_tokens=10)
    if not has_tower(twin):
        outputs = llm.generate([ids(size) for size in (20, NATIVE - 6, 70)], params, use_tqdm=False)
        GeneratingOracle(twin).check_outputs(outputs)
        return
    oracle = VisionOracle(twin)
    params.allowed_token_ids = list(range(IMAGE))  # transformers would look for an image behind a sampled placeholder
    [sight] = {each[-1].placeholder for each in VISION_VARIANTS.values() if each[0] == oracle.model.config.model_type}
    prompt = ids(NATIVE, vocab=IMAGE) + llm.get_tokenizer().encode(sight, add_special_tokens=False) + [7]
    [output] = llm.generate(
        {"prompt_token_ids": prompt, "multi_modal_data": {"image": PICTURES[0]}}, params, None, False
    )
    [sample] = output.outputs
    found = [entries[token].logprob for token, entries in zip(sample.token_ids, sample.logprobs, strict=True)]
    expected = oracle.chosen(output.prompt_token_ids, sample.token_ids, PICTURES[:1])
    assert found == pytest.approx(expected.tolist(), abs=NEAR_TIE)
