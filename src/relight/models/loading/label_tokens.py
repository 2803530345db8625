"""Makes a classifier's weight from the rows that a language model's head has for some tokens."""

from relight.models.base import CausalLM
from relight.models.loading.stored import Stored

HEAD, CLASSIFIER = "lm_head.weight", "pooler.layers.0.weight"


def derive_classifier(model: CausalLM, table: str, stored: Stored) -> None:
    """Put the classifier in place of the stored head, or of a tied one, whose weight is the embedding `table`."""
    spec = model.spec
    if not spec.pooler or not (labels := spec.pooler.label_tokens):
        return
    if HEAD not in stored and table in stored and spec.config["tie_word_embeddings"]:
        stored.copy(table, HEAD)
    head = stored.take(HEAD, (spec.vocab_size, model.output_size))
    weight = head[list(map(int, labels.tokens))].float()
    stored.offer(CLASSIFIER, weight if labels.baseline is None else weight - head[int(labels.baseline)].float())
