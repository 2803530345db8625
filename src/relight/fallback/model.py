"""transformers' model as a `CausalLM`, with the replacements that the front has planned."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, cast

import msgspec
import torch
import transformers
from torch import Tensor, nn

from relight.core.errors import StartupError
from relight.core.fallback import Fallback
from relight.core.model import ModelSpec
from relight.fallback import layers
from relight.fallback.experts import RoutedExperts
from relight.fallback.interfaces import call_model, handled_by, source_files
from relight.fallback.layers import SINKS, CachedAttention, HostedLinear
from relight.fallback.skeleton import build_skeleton
from relight.models.base import AttentionInput, CausalLM, ModelInput, ModelOutput
from relight.models.layers.embedding import Embedding
from relight.ops import Ops
from relight.ops.settings import Activation, Angles, NormKind


class TransformersLM(CausalLM):
    """Its modules and parameters are those of transformers' model, under their own paths. It has no memory at first."""

    def __init__(self, spec: ModelSpec, ops: Ops, dtype: torch.dtype) -> None:
        with torch.device("meta"):
            super().__init__(spec, ops)
        plan = spec.fallback
        assert plan is not None
        if plan.transformers_version != transformers.__version__:
            raise StartupError(
                f"the model was checked with transformers {plan.transformers_version}, but this engine has "
                f"{transformers.__version__}; install one release everywhere, and start again"
            )
        inner = build_skeleton(spec.folder, plan.stored_config, plan.runs_remote_code, dtype)
        self._modules, self._parameters, self._buffers = inner._modules, inner._parameters, inner._buffers
        self.plan, self._dtype = plan, dtype
        self._files = source_files(inner.modules())
        self._dropped: list[tuple[nn.Module, str, Tensor]] = []
        pairs = zip(spec.layers, plan.attention, strict=True)
        attention = nn.ModuleList(CachedAttention(layer, call, ops, dtype) for layer, call in pairs)
        self._inner: transformers.PreTrainedModel
        self._attention: nn.ModuleList
        vars(self).update(_inner=inner, _attention=attention)  # not children, which they would share with `inner`
        with torch.device("meta"):
            vars(self)["lm_head"] = self._replace_modules(plan)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def embedding(self) -> Embedding:
        return cast(Embedding, self._inner.get_input_embeddings())

    @property
    def layers(self) -> nn.ModuleList:
        """A module for each call of the attention interface, which is all that is known of the model's layers."""
        return self._attention

    def get_submodule(self, target: str) -> nn.Module:
        """Find a module by its path in transformers' model, where `lm_head` or `layers` may be something else."""
        return self._inner.get_submodule(target)

    def aliases(self, module: str) -> list[str]:
        return [module]

    def _replace_modules(self, plan: Fallback) -> HostedLinear:
        """Put Relight's layers in, and return the head."""
        for path in plan.unused:
            parent, _, name = path.rpartition(".")
            self._drop(self.get_submodule(parent), [name])
        for paths in plan.linears:
            self._host(paths)
        for path, mlp in plan.mlps.items():
            gate_up = self._host([f"{path}.{mlp.gate}", f"{path}.{mlp.up}"], cast(Activation, mlp.activation))
            self._override(path, layers.gated_mlp, gate_up, self.get_submodule(f"{path}.{mlp.down}"))
        for path, norm in plan.norms.items():
            module = self.get_submodule(path)
            if module.weight.dtype == self.dtype:  # transformers keeps some in float32 beside float16
                self._override(path, layers.norm, module, self.ops, cast(NormKind, norm.kind), norm.eps)
        for path, top_k in plan.experts.items():
            self._inner.set_submodule(path, RoutedExperts(self.get_submodule(path), self.ops, top_k))
        shared = self.get_submodule(plan.head).weight
        head = self._host([plan.head])
        head.usually_dense = True  # a config's rules leave it out by the name `lm_head`, which it may not have
        if any(shared is each for each in self.parameters()):
            head.weight = cast(nn.Parameter, shared)
        return head

    def _host(self, paths: Iterable[str], activation: Activation | None = None) -> HostedLinear:
        first, *others = paths
        originals = {path.rpartition(".")[2]: self.get_submodule(path) for path in (first, *others)}
        linear = HostedLinear(originals, self.ops, activation)
        for original in originals.values():
            self._drop(original, [name for name, _ in original.named_parameters()])
        self._inner.set_submodule(first, linear)
        for index, path in enumerate(others, 1):
            self._override(path, linear.take, index)
        return linear

    def _override(self, path: str, function: Callable[..., Tensor], *args: object) -> None:
        vars(self.get_submodule(path))["forward"] = functools.partial(function, *args)

    def _drop(self, module: nn.Module, names: list[str]) -> None:
        for name in names:
            if name in module._parameters:  # a module may have several paths
                self._dropped.append((module, name, getattr(module, name)))
                delattr(module, name)

    def place_stand_ins(self) -> None:
        """Give each dropped parameter a tensor without memory, for code that asks for its shape, type or device.

        Call it once the model has its memory. Any use of the numbers makes the logits NaN.
        """
        for module, name, blank in self._dropped:
            number = torch.full((), torch.nan, device=self.device).to(blank.dtype)
            setattr(module, name, number.expand(blank.shape))

    def forward(self, inputs: ModelInput) -> ModelOutput:
        if inputs.inner_layers:
            raise ValueError("a model that runs through transformers cannot give the states of inner_layers")
        step = _Step(self._attention, inputs)
        with handled_by(step, self._files), self.lm_head.register_forward_pre_hook(_stop_at_head):
            try:
                call_model(self._inner, inputs.tokens.long()[None], inputs.positions.long()[None])
            except _HeadReached as reached:
                hidden = reached.hidden[0]
        step.check_finished()
        return ModelOutput(hidden if inputs.wanted_rows is None else hidden.index_select(0, inputs.wanted_rows))

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(hidden)[:, : self.spec.vocab_size]
        for method, operand in map(msgspec.structs.astuple, self.plan.logit_steps):
            logits = getattr(logits, method)(*([] if operand is None else [operand]))
        return logits.contiguous()


class _HeadReached(Exception):
    """Ends a pass before its head, which then scores only the rows that are wanted."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _stop_at_head(_: nn.Module, args: tuple[Tensor, ...]) -> NoReturn:
    raise _HeadReached(args[0])


class _Step:
    """The `Handler` of one pass. The model's nth call of the attention interface has the cache's nth layer."""

    def __init__(self, attention: nn.ModuleList, inputs: ModelInput) -> None:
        self._attention, self._inputs = attention, inputs
        self._number = 0
        self._angles: Angles | None = None  # for the next call
        self._halves: dict[tuple[Tensor, Tensor], Angles] = {}  # most layers share the model's cosines and sines

    def make_mask(self, settings: dict[str, Any]) -> None:
        return None

    def rotate(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Leave the rotation to the kernel that stores the keys, where the front has found that to be the same."""
        if self._number == len(self._attention) or not self._attention[self._number].fuses_rope:
            return function(*args, **kwargs)
        q, k, cos, sin = args[:4]
        if (cos, sin) not in self._halves:
            half = cos.shape[2] // 2
            self._halves[cos, sin] = Angles(
                cos[0, :, :half].float().contiguous(), sin[0, :, :half].float().contiguous()
            )
        self._angles = self._halves[cos, sin]
        return q, k

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, settings: dict[str, Any]) -> Tensor:
        step = self._inputs.attention[self._number]
        assert isinstance(step, AttentionInput)
        out: Tensor = self._attention[self._number](q, k, v, step, self._angles, settings.get(SINKS))
        self._number, self._angles = self._number + 1, None
        return out

    def run_experts(self, module: nn.Module, x: Tensor, expert_ids: Tensor, weights: Tensor) -> NoReturn:
        raise RuntimeError(f"{type(module).__name__} did not run when the model was checked")

    def check_finished(self) -> None:
        if self._number != len(self._attention):
            raise RuntimeError(
                f"the model called attention {self._number} times, and {len(self._attention)} when checked"
            )
