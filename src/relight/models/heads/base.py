"""What every draft head is to the engine."""

from torch import Tensor

from relight.models.base import CausalLM, ModelInput


class DraftHead(CausalLM):
    """`forward` is one pass of drafting, and `logits` scores its hidden states. `DraftHeadSpec` lists the passes.

    A pass has only decodes, and may be captured in a CUDA graph. Its `ModelInput.attention` has each layer under its
    number in the head, or under its `kv_source`. A head with a pass for each draft gets the target's final hidden state
    at p - 1 as `ModelInput.hidden_states` in the first, and its own `ModelOutput.carried_states` in the others.
    """

    def bind(self, target: CausalLM) -> None:
        """Borrow what the head shares with the same rank's shard of its target, once that has memory."""
        raise NotImplementedError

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
