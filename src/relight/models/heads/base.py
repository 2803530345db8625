"""What every draft head is to the engine."""

from torch import Tensor

from relight.core.model import ModelSpec
from relight.models.base import CausalLM, ModelInput
from relight.models.layers.embedding import Embedding
from relight.ops import Ops


class DraftHead(CausalLM):
    """`forward` is one pass of drafting, and `logits` scores its hidden states. `DraftHeadSpec` lists the passes.

    A pass has only decodes, and may be captured in a CUDA graph. Its `ModelInput.attention` has each layer under its
    number in the head, or under its `kv_source`. A head with a pass for each draft gets the target's final hidden state
    at p - 1 as `ModelInput.hidden_states` in the first, and its own `ModelOutput.carried_states` in the others.
    """

    target: CausalLM  # from `bind` on

    @classmethod
    def fit(cls, spec: ModelSpec, target: ModelSpec, max_drafts: int | None) -> ModelSpec:
        """Make the `spec` that the head's config gives into a head of `target`, or raise a `ValueError`.

        The front calls it. `max_drafts` is the longest draft, if the user has chosen one.
        """
        raise NotImplementedError

    @staticmethod
    def require_equal(what: str, own: object, targets: object) -> None:
        """Refuse a head that differs from its target in `what`."""
        if own != targets:
            raise ValueError(f"its {what} is {own} and the model's is {targets}; use the head made for this model")

    def bind(self, target: CausalLM) -> None:
        """Borrow what the head shares with the same rank's shard of its target, once that has memory."""
        vars(self)["target"] = target  # not as a submodule, whose parameters would count as the head's

    def store_context(self, inputs: ModelInput) -> None:
        """Write the head's keys and values for the tokens that the target has just computed, if it keeps any.

        `inputs` is the target's, with the head's `attention`. Its `hidden_states` are the target's `inner_layers` side
        by side, or for "mtp" the target's final state at the position before each token. At position 0 that is zeros.
        """

    @property
    def rescores(self) -> bool:
        """Whether the drafts of one pass have to be chosen in order, each from `rescore`."""
        return False

    def rescore(self, logits: Tensor, hidden: Tensor, previous_tokens: Tensor) -> Tensor:
        """Return the scores of one draft of each sequence, given the token before it. Only rank 0 calls it."""
        return logits


class BorrowingHead(DraftHead):
    """A head that has no vocabulary of its own: its target embeds its tokens, and scores its hidden states."""

    def __init__(self, spec: ModelSpec, ops: Ops) -> None:
        super().__init__(spec, ops)
        self.register_module("lm_head", None)
        self.no_embedding = Embedding(0, spec.hidden_size)  # its empty weight still tells the type and the device

    @property
    def embedding(self) -> Embedding:
        return self.no_embedding

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.target.lm_head(hidden)
        return logits
