"""DFlash2: DFlash with short convolutions along the block, and a selector that fits each draft to the one before."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from relight.core import checks
from relight.core.model import ModelSpec
from relight.core.options import MAX_DRAFTS
from relight.models.base import LayerContext, Stream
from relight.models.config.family import MAX_COUNT
from relight.models.decoder import DecoderLayer
from relight.models.heads.dflash import SETTINGS, DFlash, DFlashConfig
from relight.models.layers.embedding import Embedding
from relight.models.layers.linear import ReplicatedLinear
from relight.models.layers.norm import Norm
from relight.ops import Ops


class DFlash2Config(DFlashConfig):
    DEFAULTS = DFlashConfig.DEFAULTS | dict.fromkeys(
        ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    )

    def check_own(self, own: dict[str, Any]) -> None:
        super().check_own(own)
        checks.integer("conv_kernel_size", own["conv_kernel_size"], 1, 1 + MAX_DRAFTS)
        checks.integer("selector_rank", own["selector_rank"], 1, MAX_COUNT)
        checks.integer("selector_top_k", own["selector_top_k"], 1, self.size("vocab_size"))
        group_size, hidden_size = checks.integer("conv_group_size", own["conv_group_size"], 1), self.size("hidden_size")
        if hidden_size % group_size:
            raise ValueError(f"conv_group_size {group_size} does not divide hidden_size {hidden_size}")


class ConvolutionPair(nn.Module):
    """A causal convolution before attention or the MLP, and one after it. Neither reaches beyond a sequence's block.

    A token's weights are `base_kernel` plus a projection of the first one's input, which a group of features shares.
    """

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        assert spec.as_head
        self.block_size = spec.as_head.block_size
        self.width = spec.config[SETTINGS]["conv_kernel_size"]
        self.group_size = spec.config[SETTINGS]["conv_group_size"]
        self.base_kernel = nn.Parameter(torch.empty(2, self.width, spec.hidden_size))
        num_outputs = 2 * self.width * spec.hidden_size // self.group_size
        self.kernel_projection = ReplicatedLinear(spec.hidden_size, num_outputs, ops, usually_dense=True)

    def forward(self, x: Tensor, between: Callable[[Tensor], Tensor]) -> Tensor:
        by_group = self.kernel_projection(x).view(len(x), 2, self.width, -1, 1)
        before, after = (by_group + self.base_kernel.unflatten(2, (-1, self.group_size))).flatten(3).unbind(1)
        return self._convolve(between(self._convolve(x, before)), after)

    def _convolve(self, x: Tensor, weights: Tensor) -> Tensor:
        """`weights` is [tokens, width, hidden_size], with the token's own first. Padding may end in part of a block."""
        out, num_blocks = x * weights[:, 0], len(x) // self.block_size
        outs, xs, block_weights = (
            each[: num_blocks * self.block_size].unflatten(0, (num_blocks, self.block_size))
            for each in (out, x, weights)
        )
        for back in range(1, min(self.width, self.block_size)):
            outs[:, back:].addcmul_(xs[:, :-back], block_weights[:, back:, back])
        return out


class Layer(DecoderLayer):
    self_attn: nn.Module

    def __init__(
        self, spec: ModelSpec, ops: Ops, make_norm: Callable[[], Norm], attention: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__(make_norm, attention, mlp)
        self.attention_conv = ConvolutionPair(spec, ops)
        self.mlp_conv = ConvolutionPair(spec, ops)

    def forward(self, x: Tensor, residual: Tensor | None, context: LayerContext) -> Stream:
        x, residual = self.input_layernorm(x, residual)
        x = self.attention_conv(x, lambda convolved: self.self_attn(convolved, context))
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp_conv(x, self.mlp), residual


class CandidateSelector(nn.Module):
    """Keeps a draft's likeliest tokens, and adds to each one's logit how well it follows the token before."""

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__()
        rank, self.top_k = spec.config[SETTINGS]["selector_rank"], spec.config[SETTINGS]["selector_top_k"]
        self.predecessor_codebook = Embedding(spec.vocab_size, rank)
        self.successor_codebook = Embedding(spec.vocab_size, rank)
        self.hidden_projection = ReplicatedLinear(spec.hidden_size, rank, ops, usually_dense=True)

    def forward(self, logits: Tensor, hidden: Tensor, previous_tokens: Tensor) -> Tensor:
        scores, candidates = logits.topk(self.top_k, sorted=False)
        wanted = self.predecessor_codebook(previous_tokens) * self.hidden_projection(hidden.contiguous())
        scores += (self.successor_codebook(candidates) * wanted[:, None]).sum(2)
        return logits.new_full(logits.shape, -torch.inf).scatter_(1, candidates, scores)


class DFlash2(DFlash):
    CONFIG = DFlash2Config

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.candidate_selector = CandidateSelector(spec, ops)

    def make_layer(self, attention: nn.Module, mlp: nn.Module) -> nn.Module:
        return Layer(self.spec, self.ops, self.make_norm, attention, mlp)

    @property
    def rescores(self) -> bool:
        return True

    def rescore(self, logits: Tensor, hidden: Tensor, previous_tokens: Tensor) -> Tensor:
        scores: Tensor = self.candidate_selector(logits, hidden, previous_tokens)
        return scores

    def rename(self, stored: str) -> str | None:
        return f"{stored}.weight" if stored.endswith("_codebook") else super().rename(stored)
