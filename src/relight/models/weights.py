"""Gives a model its weights, in three separate moves: build it without memory, give it memory, fill that."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from relight.core.checkpoint import weight_files
from relight.core.errors import StartupError, brief
from relight.core.model import ModelSpec
from relight.models import family_class
from relight.models.layers import CausalLM
from relight.models.linear import Linear
from relight.ops import Ops

HEAD = "lm_head.weight"
DERIVED = "rotary_emb.inv_freq"  # old checkpoints store these; they follow from the config


def build(spec: ModelSpec, ops: Ops) -> CausalLM:
    with torch.device("meta"):
        model = family_class(spec.architecture)(spec, ops)
    if spec.tied_head:
        model.lm_head.weight = model.embedding.weight
    return model.eval()


def shapes(model: CausalLM) -> list[torch.Size]:
    return [parameter.shape for parameter in model.parameters()]


def count(model: CausalLM) -> int:
    return sum(shape.numel() for shape in shapes(model))


def attach(model: CausalLM, memory: list[Tensor]) -> None:
    """Make `memory`, one tensor for each of `shapes`, the model's parameters. Another process may own it."""
    pairs = zip(model.parameters(), memory, strict=True)
    replacements = {meta: nn.Parameter(tensor, requires_grad=False) for meta, tensor in pairs}
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[meta])
    model.to(model.embedding.weight.device)  # the buffers


def fill_randomly(model: CausalLM, seed: int) -> None:
    generator = torch.Generator(model.embedding.weight.device).manual_seed(seed)
    for parameter in model.parameters():
        parameter.normal_(std=0.02, generator=generator)
    for module in model.modules():
        if reset := getattr(module, "reset", None):
            reset()


def fill_from_checkpoint(model: CausalLM, spec: ModelSpec) -> None:
    """Fill each parameter exactly once. Anything missing, unknown, repeated or misshapen refuses the start."""
    targets = dict(model.checkpoint_tensors())
    sources = _locate(weight_files(Path(spec.folder)))
    spare_head = None
    if spec.tied_head:
        head = targets.pop(HEAD)
        embedding = next(name for name, target in targets.items() if target.data_ptr() == head.data_ptr())
        if embedding in sources:
            spare_head = sources.pop(HEAD, None)
        elif HEAD in sources:  # either name may stand for the pair
            targets[HEAD] = targets.pop(embedding)
    for problem, names in ("lacks", targets.keys() - sources), ("has unknown tensors:", sources.keys() - targets):
        if names:
            listed = ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            raise StartupError(f"the checkpoint in {spec.folder} does not match its config: it {problem} {listed}")

    for name, file in sources.items():
        targets[name].copy_(_read(file, name, targets[name].shape))
    if spare_head and not torch.equal(_read(spare_head, HEAD, head.shape).to(head), head):
        raise StartupError(
            f"{HEAD} in {spare_head} differs from the embedding, but the config ties them; "
            "set tie_word_embeddings to false to use it"
        )


def pack_for_cpu(model: CausalLM) -> None:
    for module in model.modules():
        if isinstance(module, Linear):
            module.pack_for_cpu()


def _locate(files: list[Path]) -> dict[str, Path]:
    sources: dict[str, Path] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as stored:
                names = [name for name in stored.keys() if not name.endswith(DERIVED)]  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {file} ({brief(error)}); download it again") from None
        for name in names:
            if sources.setdefault(name, file) != file:
                raise StartupError(f"{name} is in both {sources[name]} and {file}")
    return sources


def _read(file: Path, name: str, shape: torch.Size) -> Tensor:
    with safe_open(file, "pt") as stored:
        tensor: Tensor = stored.get_tensor(name)
    if tensor.shape != shape:
        raise StartupError(f"{name} in {file} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise StartupError(f"{name} in {file} is stored as {tensor.dtype}; quantized weights are not supported")
    return tensor
