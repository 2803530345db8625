"""The description of a *pooling model*, which turns each prompt into one vector and generates nothing."""

from typing import Any, Literal

import msgspec

from relight.core import checks

Task = Literal["embed", "classify"]
# How a prompt's hidden states become one vector, by the names of sentence-transformers.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["identity", "tanh", "relu", "gelu", "sigmoid", "silu"]
OutputActivation = Literal["identity", "normalize", "sigmoid", "softmax", "tanh"]
DENSE_TENSORS = "linear"  # the module whose weight and bias a Dense module's own file has


class DenseSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A linear layer after the pooling."""

    in_features: int
    out_features: int
    bias: bool
    activation: DenseActivation = "identity"
    normalizes_input: bool = False  # whether its input is first scaled to length 1
    stored_as: str = ""  # the module of the checkpoint that has its tensors
    folder: str = ""  # below the checkpoint's, if it has a weight file of its own


class LabelTokens(msgspec.Struct, frozen=True):
    """A classifier whose logits are those of some tokens under the language model's own head."""

    tokens: tuple[int | str, ...]  # one for each label; the front turns names into ids before an engine starts
    baseline: int | str | None = None  # the token whose logit is taken from each of theirs


class TextRules(msgspec.Struct, frozen=True, kw_only=True):
    """What the checkpoint asks to be done to a text before the model sees it. Only the front reads this."""

    max_tokens: int | None = None  # the length to which the checkpoint has longer texts cut
    truncates: bool = True  # whether they are cut to it, or else refused
    lower_case: bool = False
    prompt: str = ""  # comes before each text, or is the system message of a template
    uses_template: bool = False  # whether texts are rendered as messages, by the tokenizer's chat template
    content_in_parts: bool = False  # whether that template takes a message's content as a list of parts
    template_kwargs: dict[str, Any] = {}


class PoolerSpec(msgspec.Struct, frozen=True, kw_only=True):
    """An engine pools by `modes` and applies `layers`. The front cuts the result and applies `activation`."""

    task: Task
    modes: tuple[Mode, ...]  # their vectors lie end to end
    layers: tuple[DenseSpec, ...] = ()
    label_tokens: LabelTokens | None = None  # from which the one layer's weight is made
    size: int = 0  # of an engine's result
    activation: OutputActivation
    use_activation: bool = True  # for a request that does not say
    dimensions: int | None = None  # for a request that does not say
    allowed_dimensions: tuple[int, ...] | None = None  # if the checkpoint lists them
    labels: tuple[str, ...] = ()
    text: TextRules = TextRules()

    @property
    def reads_every_token(self) -> bool:
        """Whether the hidden states of all of a prompt's tokens are needed, so that none may come from a cache."""
        return self.modes != ("lasttoken",)

    def check_dimensions(self, dimensions: int | None) -> None:
        """Refuse a length to which this model's vectors cannot be cut."""
        if dimensions is None:
            return
        if self.task != "embed":
            checks.refuse("dimensions", "left out for a model that classifies", dimensions)
        checks.integer("dimensions", dimensions, 1, self.size)
        if self.allowed_dimensions is not None and dimensions not in (*self.allowed_dimensions, self.size):
            sizes = ", ".join(map(str, sorted({*self.allowed_dimensions, self.size})))
            checks.refuse("dimensions", f"one that the model's config allows ({sizes})", dimensions)
