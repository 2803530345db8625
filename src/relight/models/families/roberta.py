"""RoBERTa and XLM-RoBERTa: BERT, whose positions count from after the id of the padding token."""

import torch
from torch import Tensor

from relight.core import checks
from relight.models.base import ModelInput
from relight.models.config.rope import ConfigSources
from relight.models.families.bert import Bert, BertConfig


class RobertaConfig(BertConfig):
    def __init__(self, sources: ConfigSources) -> None:
        super().__init__(sources)
        pad = (self.values | sources.stored | sources.overrides)["pad_token_id"]
        self.values["pad_token_id"] = checks.integer("pad_token_id", pad, 0, self.max_positions - 3)
        self.max_positions -= pad + 1


class Roberta(Bert):
    CONFIG = RobertaConfig
    BASE = "roberta"
    CLASSIFIER = "classifier.dense", "classifier.out_proj"

    def position_ids(self, inputs: ModelInput) -> Tensor:
        """Count each sequence's tokens. A text may spell the padding token, which has its own row and is skipped."""
        pad = self.spec.config["pad_token_id"]
        is_counted = inputs.tokens != pad
        counts = is_counted.cumsum(0)
        firsts = torch.arange(len(counts), device=counts.device) - inputs.positions
        in_sequence: Tensor = counts - counts[firsts] + is_counted[firsts]
        return torch.where(is_counted, pad + in_sequence, pad)
