"""Pipeline parallelism: a stage keeps a range of layers, under the names that they have in the whole model."""

from relight.models.base import CausalLM


def keep_stage(model: CausalLM) -> None:
    """Drop the other stages' layers, and the modules that the family declares for the first or the last stage."""
    shard, layers = model.shard, model.layers
    paths = {module: path for path, module in model.named_modules()}
    dropped = []
    if not shard.is_first:
        dropped += model.first_stage_modules()
        model.embedding.keep_rows(range(0))  # its empty weight still tells the model's type and device
        model.elsewhere.append(paths[model.embedding])
    if not shard.is_last:
        dropped += [*model.last_stage_modules(), model.pooler or model.lm_head]
    if model.tower and not shard.needs_tower:
        dropped.append(model.tower)
    for module in dropped:
        model.elsewhere.append(paths[module])
        parent, _, name = paths[module].rpartition(".")
        setattr(model.get_submodule(parent), name, None)
    for number, layer in list(enumerate(layers)):
        if number not in shard.layers:
            model.elsewhere.append(paths[layer])
            delattr(layers, str(number))  # `del layers[number]` would renumber the others
