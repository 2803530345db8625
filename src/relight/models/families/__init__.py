"""One file for each family, with what is its own: how it reads its config, and what its layers are made of.

`qwen2.py` is a short example, and `tests/models/test_new_family.py` has a family with modules and a config of its own.
A module's attribute path is its tensors' name in the checkpoint, and `rename` handles the exceptions.

- The config: subclass `FamilyConfig`, as the class's `CONFIG`. Its `layer` gives each layer's `LayerSpec`, and its
  `mlp` the MLP's sizes. A `ValueError` there refuses the model before its weights are downloaded.
- The layers: write `make_layer` in a subclass of `DecoderLM`, if the checkpoint has Llama's `model.layers`. Any other
  layout subclasses `CausalLM`, as `gpt2.py` does.
- Attention: use `SelfAttention`, or your own projections around `self.attn(q, k, v, context)`, where `attn` is a
  `PagedAttention`. It applies the heads' norms and RoPE, and writes the cache.
- A layer that reads another's keys and values has a `kv_source` in its `LayerSpec`, and calls that layer's
  `PagedAttention` without `k` and `v`, as in `gemma4.py`.
- A recurrent layer is a `GatedDeltaNet`, whose `LayerSpec` has a `Recurrent` cache, as in `qwen3_5.py`.
- A text model inside a multimodal checkpoint sets `MULTIMODAL = True` in its `DecoderLM`. For images, name a `Tower` of
  `models/vision` as the class's `TOWER`, and add a line to `VISION_VARIANTS` in `tests/support/vision.py`.
- A linear layer is a `ColumnParallelLinear`, a `RowParallelLinear` or a `ReplicatedLinear`. The first two name the axis
  that they divide: `Heads`, `KVHeads`, or an `Intermediate` that the layers of one MLP share. Other parameters shard in
  a `PerFeatureModule`.
- Two projections of one input that may differ in format are a `PairedLinear`, which is one GEMM where they agree.
- `first_stage_modules` and `last_stage_modules` say which pipeline stage holds the modules outside the layers.

The last layer may drop the tokens whose outputs nobody wants. So a tensor that bypasses attention, such as a gate, must
pass through a module before it meets attention's output: use `nn.Sigmoid`, not `torch.sigmoid`. See `RowFilter`.
"""
