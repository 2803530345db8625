"""Pipeline parallelism: a stage keeps a run of layers, under the names that they have in the whole model."""

from relight.models.base import CausalLM


def keep_stage(model: CausalLM) -> None:
    """The siblings that come before the layers are the first stage's, and those after them the last's."""
    shard, layers, paths = model.shard, model.layers, {module: path for path, module in model.named_modules()}
    siblings = list(model.get_submodule(paths[layers].rpartition(".")[0]).children())
    middle = siblings.index(layers)
    others = [layer for number, layer in enumerate(layers) if number not in shard.layers]
    if not shard.is_first:
        others += siblings[:middle]
    if not shard.is_last:
        others += [*siblings[middle + 1 :], model.lm_head]
    for module in others:
        model.elsewhere.append(paths[module])
        parent, _, name = paths[module].rpartition(".")
        if module is model.embedding:  # its weight still tells the model's type and device
            model.embedding.keep_rows(range(0))
        elif parent == paths[layers]:
            delattr(layers, name)
        else:
            setattr(model.get_submodule(parent), name, None)
