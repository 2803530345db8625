"""Finds and checks a drafter's own checkpoint. Every refusal comes before any weights are downloaded."""

import re
from pathlib import Path

from relight.core.errors import StartupError, concerning_the_draft
from relight.core.model import ModelSpec, check_dtype
from relight.core.options import NGRAM, EngineOptions
from relight.core.quantization import choose_quantization
from relight.front.checkpoint import hub
from relight.front.checkpoint.config import describe_served
from relight.front.checkpoint.heads import read_head
from relight.text.tokenizer import Tokenizer
from relight.text.tokenizer_files import has_tokenizer

HEAD_MARKS = re.compile(r"eagle|medusa|speculator|draft_vocab_size", re.IGNORECASE)
PADDING_IDS, PADDING_SHARE = 1024, 0.1  # sizes that are further apart than both belong to different vocabularies


class Draft:
    """A draft model or a head that suits `target`, which is `served` with these options and this tokenizer."""

    def __init__(self, served: EngineOptions, target: ModelSpec, tokenizer: Tokenizer | None) -> None:
        options = served.for_draft()
        assert options
        self._options = options
        self.notices: list[str] = []
        with concerning_the_draft(options.model):
            self._folder = hub.draft_folder(options)
            self.spec = read_head(self._folder, target, served) or self._describe_model()
            _check_method(served.spec_method, self.spec)
            if self.spec.is_recurrent:
                raise StartupError(
                    "it has recurrent layers, which a draft model cannot have; "
                    f"draft with a model whose layers all have attention, or with {NGRAM!r}"
                )
            check_dtype(self.spec, options.dtype)
            choose_quantization(self.spec.quantization, options)
            if (length := options.speculative_max_model_len or 0) > self.spec.max_positions:
                raise StartupError(
                    f"speculative_max_model_len {length} exceeds its {self.spec.max_positions} positions; lower it"
                )
            if self.spec.as_head:  # it has its target's tokens
                return
            if tokenizer and has_tokenizer(self._folder):
                _compare_tokens(tokenizer, Tokenizer(self._folder, options.trust_remote_code))
            else:
                _compare_sizes(target.vocab_size, self.spec.vocab_size)
                why = "it has no tokenizer" if tokenizer else "skip_tokenizer_init is set"
                self.notices.append(f"the draft model's tokens were not compared with the model's, because {why}")

    def fetch_weights(self) -> None:
        with concerning_the_draft(self._options.model):
            hub.fetch_weights(self._options, self._folder)

    def _describe_model(self) -> ModelSpec:
        config = hub.read_optional_json(self._folder / hub.CONFIG_FILE)
        words = [*config, str(config.get("architectures")), str(config.get("model_type"))]
        if config.get("num_hidden_layers") == 1:  # only the name tells the first EAGLE's heads from a Llama
            words.append(Path(self._options.model).name)
        if any(map(HEAD_MARKS.search, words)):
            raise StartupError(
                "it is a head on another model's hidden states (EAGLE, Medusa or the like), which is not supported; "
                f"draft with a DFlash head, a whole small model of the same tokenizer, or {NGRAM!r}"
            )
        return describe_served(self._folder, self._options)


def _check_method(method: str | None, draft: ModelSpec) -> None:
    """Refuse a drafter that is not the kind of head which vLLM's `method` names."""
    if method is None:
        return
    kind, name = ("dflash", "a DFlash head") if method == "dflash" else ("assistant", "Gemma 4's assistant")
    if not draft.as_head or draft.as_head.method != kind:
        raise StartupError(
            f"it is a {draft.architecture}, and the speculative method {method!r} takes {name} as its model; "
            "leave the method or the model out"
        )


def _compare_tokens(target: Tokenizer, draft: Tokenizer) -> None:
    """Refuse a draft whose learned tokens differ. Added tokens may, since models of one family rename each other's."""
    ours, theirs = ({token: name for name, token in each.hf.get_vocab().items()} for each in (target, draft))
    added = set(target.added_ids.values()) & set(draft.added_ids.values())
    if differing := [token for token in (ours.keys() & theirs.keys()) - added if ours[token] != theirs[token]]:
        first = min(differing)
        raise StartupError(
            f"its tokenizer differs from the model's: token id {first} is {theirs[first]!r} in the draft and "
            f"{ours[first]!r} in the model; choose a draft of the model's own family, or {NGRAM!r}"
        )


def _compare_sizes(target: int, draft: int) -> None:
    if abs(target - draft) > max(PADDING_IDS, PADDING_SHARE * max(target, draft)):
        raise StartupError(
            f"its vocabulary has {draft} tokens and the model's {target}, which padding does not explain; "
            f"choose a draft of the model's own family, or {NGRAM!r}"
        )
