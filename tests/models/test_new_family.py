"""A family that is defined here, and nowhere else, loads, shards and quantizes like those that are shipped.

Its layers differ in their heads, its attention has two more linear layers, and its modules come in an unusual order.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from relight.core.model import LayerSpec, Paged
from relight.front.checkpoint.config import describe_model
from relight.models import FAMILIES, Family
from relight.models.config.family import FamilyConfig
from relight.models.decoder import DecoderLayer, DecoderLM
from relight.models.layers.attention import PagedAttention
from relight.models.layers.axes import Heads, Intermediate, KVHeads
from relight.models.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from tests.support.quantized import STAYS_PACKED, Gptq, quantized_copy, save
from tests.support.ranks import Ranks, expected_logits

VOCAB, HIDDEN, INTERMEDIATE, EPS, THETA = 100, 64, 160, 1e-5, 1e4
SHAPES = [(8, 4, 16, 9), (4, 1, 32, 0), (8, 4, 16, 9)]  # each layer's heads, KV heads, head size and window


class GatedConfig(FamilyConfig):
    def layer(self, number):
        heads, kv_heads, head_dim, window = self.values["layer_shapes"][number]
        return LayerSpec(heads, head_dim, self.rope, Paged(kv_heads, head_dim, window))


class GatedAttention(nn.Module):
    def __init__(self, layer, ops):
        super().__init__()
        self.o_proj = RowParallelLinear(Heads(layer), HIDDEN, ops, bias=True)
        self.head_gate = ColumnParallelLinear(HIDDEN, [Heads(layer, width=1)], ops, bias=True)
        self.bypass = ReplicatedLinear(HIDDEN, HIDDEN, ops)
        self.q_proj = ColumnParallelLinear(HIDDEN, [Heads(layer)], ops)
        self.kv_proj = ColumnParallelLinear(HIDDEN, {"k_proj": KVHeads(layer), "v_proj": KVHeads(layer)}, ops)
        self.attn = PagedAttention(layer, ops)
        self.sigmoid = nn.Sigmoid()

    def forward(self, x, context):
        gate = self.head_gate(x)
        k, v = self.kv_proj.parts(x)
        heads = self.attn(self.q_proj(x), k, v, context).unflatten(1, (gate.shape[1], -1))
        return self.o_proj((heads * self.sigmoid(gate)[..., None]).flatten(1)) + self.bypass(x)


class UnfusedMLP(nn.Module):
    def __init__(self, ops):
        super().__init__()
        features = Intermediate(INTERMEDIATE)
        self.down_proj = RowParallelLinear(features, HIDDEN, ops)
        self.up_proj = ColumnParallelLinear(HIDDEN, [features], ops)
        self.gate_proj = ColumnParallelLinear(HIDDEN, [features], ops, activation="silu")

    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * self.up_proj(x))


class Gated(DecoderLM):
    CONFIG = GatedConfig

    def make_layer(self, number):
        return DecoderLayer(self.make_norm, GatedAttention(self.spec.layers[number], self.ops), UnfusedMLP(self.ops))


class Misdeclared(Gated):
    def make_layer(self, number):
        layer = super().make_layer(number)
        layer.mlp.up_proj = ColumnParallelLinear(HIDDEN, [Intermediate(INTERMEDIATE)], self.ops)
        return layer


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "GatedForCausalLM", Family("llama", __name__, "Gated"))


@pytest.fixture(scope="module")
def tensors():
    shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "model.norm.weight": (HIDDEN,)}
    shapes["lm_head.weight"] = VOCAB, HIDDEN
    for number, (heads, kv_heads, head_dim, _) in enumerate(SHAPES):
        own = {
            "input_layernorm.weight": (HIDDEN,),
            "post_attention_layernorm.weight": (HIDDEN,),
            "self_attn.q_proj.weight": (heads * head_dim, HIDDEN),
            "self_attn.k_proj.weight": (kv_heads * head_dim, HIDDEN),
            "self_attn.v_proj.weight": (kv_heads * head_dim, HIDDEN),
            "self_attn.o_proj.weight": (HIDDEN, heads * head_dim),
            "self_attn.o_proj.bias": (HIDDEN,),
            "self_attn.head_gate.weight": (heads, HIDDEN),
            "self_attn.head_gate.bias": (heads,),
            "self_attn.bypass.weight": (HIDDEN, HIDDEN),
            "mlp.gate_proj.weight": (INTERMEDIATE, HIDDEN),
            "mlp.up_proj.weight": (INTERMEDIATE, HIDDEN),
            "mlp.down_proj.weight": (HIDDEN, INTERMEDIATE),
        }
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in own.items()}
    torch.manual_seed(0)
    return {name: torch.randn(shape) / (shape[1] ** 0.5 if shape[1:] else 1) for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tensors):
    config = {
        "architectures": ["GatedForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": len(SHAPES),
        "num_attention_heads": 4,
        "layer_shapes": SHAPES,
        "rms_norm_eps": EPS,
        "rope_theta": THETA,
    }
    return save(tmp_path_factory.mktemp("gated"), config, tensors)


def plain_logits(tensors, tokens):
    """Compute the family's logits for one whole sequence, with nothing of Relight's."""

    def linear(name, x):
        return F.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    def norm(name, x):
        return F.rms_norm(x, [HIDDEN], tensors[f"{name}.weight"], EPS)

    def rotate(x):
        half = x.shape[2] // 2
        angles = positions[:, None, None] * THETA ** (-torch.arange(half) / half)
        turned = torch.complex(*x.chunk(2, 2)) * torch.polar(torch.ones(1), angles)
        return torch.cat([turned.real, turned.imag], 2)

    positions, stream = torch.arange(len(tokens)), tensors["model.embed_tokens.weight"][tokens]
    ages = positions[:, None] - positions
    for number, (_, _, head_dim, window) in enumerate(SHAPES):
        layer = f"model.layers.{number}"
        x = norm(f"{layer}.input_layernorm", stream)
        q, k, v = (linear(f"{layer}.self_attn.{part}_proj", x).unflatten(1, (-1, head_dim)) for part in "qkv")
        by_head = (part.transpose(0, 1) for part in (rotate(q), rotate(k), v))
        visible = (ages >= 0) & (ages < (window or len(tokens)))
        heads = F.scaled_dot_product_attention(*by_head, visible, enable_gqa=True).transpose(0, 1)
        gated = heads * linear(f"{layer}.self_attn.head_gate", x).sigmoid()[..., None]
        stream = stream + linear(f"{layer}.self_attn.o_proj", gated.flatten(1)) + linear(f"{layer}.self_attn.bypass", x)
        x = norm(f"{layer}.post_attention_layernorm", stream)
        inner = F.silu(linear(f"{layer}.mlp.gate_proj", x)) * linear(f"{layer}.mlp.up_proj", x)
        stream = stream + linear(f"{layer}.mlp.down_proj", inner)
    return linear("lm_head", norm("model.norm", stream))


def test_the_familys_own_config_class_describes_its_layers(folder):
    layers = describe_model(folder).layers
    assert [(each.num_heads, each.cache.kv_heads, each.head_dim, each.cache.window) for each in layers] == SHAPES


@pytest.mark.parametrize(("tensor", "stages"), [(1, 1), (2, 1), (4, 1), (1, 3), (2, 2)])
def test_the_whole_model_and_its_shards_equal_plain_pytorch(folder, tensors, tensor, stages):
    expected = expected_logits(lambda tokens: plain_logits(tensors, tokens), VOCAB)
    torch.testing.assert_close(Ranks(folder, tensor, stages).logits(), expected, atol=1e-4, rtol=0)


def test_a_rank_holds_its_heads_of_the_gate_and_all_of_the_replicated_layer(folder, tensors):
    for rank, model in enumerate(Ranks(folder, 4, platform=STAYS_PACKED).models):
        attention, name = model.layers[0].self_attn, "model.layers.0.self_attn"
        assert torch.equal(attention.head_gate.weight, tensors[f"{name}.head_gate.weight"][2 * rank : 2 * rank + 2])
        assert torch.equal(attention.bypass.weight, tensors[f"{name}.bypass.weight"])


def test_shards_with_act_order_equal_the_dequantized_twin(folder, tmp_path):
    packed, twin, _ = quantized_copy(folder, tmp_path, Gptq(group=32, order="own"))
    found = Ranks(packed, 2, 2, platform=STAYS_PACKED).logits()
    torch.testing.assert_close(found, Ranks(twin).logits(), atol=1e-4, rtol=0)


def test_an_intermediate_axis_that_leads_nowhere_is_refused(folder, monkeypatch):
    monkeypatch.setitem(FAMILIES, "GatedForCausalLM", Family("llama", __name__, "Misdeclared"))
    with pytest.raises(TypeError, match=r"axis of model\.layers\.0\.mlp\.up_proj must be one object"):
        Ranks(folder, 2)
