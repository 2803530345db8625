"""The same workload through transformers' `generate`, as one left-padded batch."""

from typing import Any

import torch
import transformers

from relight.core.errors import RelightError
from relight.core.messages import Ready
from relight.core.model import ModelSpec


class TransformersPeer:
    def __init__(self, spec: ModelSpec, engine: Ready, *, dummy: bool) -> None:
        transformers.logging.disable_progress_bar()
        auto, dtype = transformers.AutoModelForCausalLM, getattr(torch, engine.dtype)
        is_trusted = bool(spec.fallback and spec.fallback.runs_remote_code)
        self._model: Any
        if dummy:
            config = transformers.AutoConfig.from_pretrained(spec.folder, trust_remote_code=is_trusted)
            with torch.device(engine.device):
                self._model = auto.from_config(config, dtype=dtype, trust_remote_code=is_trusted)
        else:
            self._model = auto.from_pretrained(spec.folder, dtype=dtype, trust_remote_code=is_trusted)
        self._model.to(engine.device).eval()
        self._model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # with no end-of-text token

    def generate(self, prompts: list[list[int]], output_lens: list[int], temperature: float, n: int) -> None:
        """Every row runs to the longest output, as `generate` does; only the tokens asked for are counted."""
        width, device = max(map(len, prompts)), self._model.device
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts] * n, device=device)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        try:
            out = self._model.generate(ids, attention_mask=ids != 0, max_new_tokens=max(output_lens), **sampling).cpu()
        except torch.OutOfMemoryError:
            raise RelightError("transformers ran out of memory on this workload") from None
        if out.shape[1] != width + max(output_lens):
            raise RelightError("transformers stopped early, so its time cannot be compared")
