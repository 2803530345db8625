"""The adapters that a front knows: by name, from `LoRARequest`s, or as the model itself."""

import dataclasses
import logging
import reprlib
import threading
from collections import OrderedDict
from typing import NamedTuple

from relight.core import checks
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.lora import Adapter, LoRARequest
from relight.core.model import ModelSpec
from relight.core.options import DEFAULT_CPU_LORAS, DEFAULT_LORA_RANK, MAX_LORA_RANK, EngineOptions
from relight.front.adapters.chat_files import ChatFiles, read_chat_files
from relight.front.adapters.config import read_config
from relight.front.adapters.copies import Copies
from relight.front.adapters.pooling import check_pooling
from relight.front.checkpoint import hub
from relight.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class LoadedAdapter(NamedTuple):
    request: LoRARequest  # by which it was asked for
    adapter: Adapter
    rank: int  # its highest
    chat: ChatFiles  # those that were saved beside it
    eos_id: int | None  # the id of the `eos_token` that those name


class Adapters:
    """Safe to use from several threads. Reading an adapter takes a while, and looking one up never waits for that."""

    def __init__(self, options: EngineOptions, spec: ModelSpec, tokenizer: Tokenizer | None) -> None:
        self.default: LoadedAdapter | None = None  # of requests that name none
        self.named: dict[str, LoadedAdapter] = {}  # It is replaced and never changed, so readers need no lock.
        self.named_at_start = self.named
        self._options, self._pooler = options, spec.pooler
        self._tokenizer, self._vocab_size = tokenizer, spec.vocab_size
        self._checker = None
        if options.enable_lora:
            from relight.front.adapters.check import AdapterChecker  # It imports torch, which would delay every start.

            self._checker = AdapterChecker(spec)
        self._max_rank = options.max_lora_rank or MAX_LORA_RANK
        self._copies = Copies()
        self._recent: OrderedDict[tuple[str, int, str], LoadedAdapter] = OrderedDict()
        self._reading, self._looking = threading.RLock(), threading.Lock()

    def start(self, default: LoRARequest | None) -> EngineOptions:
        """Read the adapters that the options name, and return the options with their rank settled."""
        self.default = self._read(default) if default else None
        self.named = self.named_at_start = {each.lora_name: self._read(each) for each in self._options.lora_requests}
        if not self._checker:
            return self._options
        ranks = [each.rank for each in (self.default, *self.named.values()) if each]
        self._max_rank = self._options.max_lora_rank or max([DEFAULT_LORA_RANK, *ranks])
        return dataclasses.replace(self._options, max_lora_rank=self._max_rank)

    def load(self, request: LoRARequest) -> None:
        """Give an adapter a name. Running requests keep any adapter that had the name before."""
        name = request.lora_name
        with self._reading:
            if name in self.named and not request.load_inplace:
                message = f"the adapter {name!r} is loaded already; set load_inplace to replace it"
                raise InvalidRequestError(message, "lora_name")
            self.named = self.named | {name: self._read_for(request, "lora_path")}

    def unload(self, name: str) -> bool:
        """Forget a name, and say whether it was known. Running requests keep their adapter."""
        with self._reading:
            was_known, self.named = name in self.named, {key: it for key, it in self.named.items() if key != name}
            self._copies.sweep()
        return was_known

    def resolve(self, request: LoRARequest | None) -> LoadedAdapter | None:
        """Return the adapter that a `LoRARequest` stands for. It is read at its first use, or with `load_inplace`."""
        if request is None:
            return self.default
        if not isinstance(request, LoRARequest):
            checks.refuse("lora_request", "a LoRARequest", request)
        if loaded := self._find_recent(request):
            return loaded
        with self._reading:
            loaded = self._find_recent(request) or self._read_for(request, "lora_request")
            with self._looking:
                self._recent[_key(request)] = loaded
                if len(self._recent) > (self._options.max_cpu_loras or DEFAULT_CPU_LORAS):
                    self._recent.popitem(last=False)
        return loaded

    def close(self) -> None:
        self._copies.close()

    def _find_recent(self, request: LoRARequest) -> LoadedAdapter | None:
        with self._looking:
            if request.load_inplace or _key(request) not in self._recent:
                return None
            self._recent.move_to_end(_key(request))
            return self._recent[_key(request)]._replace(request=request)

    def _read_for(self, request: LoRARequest, param: str) -> LoadedAdapter:
        try:
            return self._read(request)
        except StartupError as error:
            raise InvalidRequestError(str(error), param) from None

    def _read(self, request: LoRARequest) -> LoadedAdapter:
        try:
            if not self._checker:
                raise StartupError("the engine has no slots for adapters; start it with enable_lora")
            folder = hub.adapter_folder(request.lora_path, self._options)
            config = read_config(folder)
            check_pooling(request.lora_path, folder, self._pooler, self._options)
            weights = hub.fetch_adapter_weights(request.lora_path, folder, self._options)
            adapter = self._copies.make(weights, config.scaling)
            rank = self._checker.check(adapter, config)
            if rank > self._max_rank:
                raise StartupError(f"its rank is {rank}, and max_lora_rank is {self._max_rank}")
            chat = read_chat_files(folder)
            return LoadedAdapter(request, adapter, rank, chat, self._find_eos_id(request.lora_name, chat.eos_token))
        except StartupError as error:
            raise StartupError(f"cannot use the adapter {reprlib.repr(request.lora_name)}: {error}") from None

    def _find_eos_id(self, name: str, eos_token: str | None) -> int | None:
        """Return the id of an adapter's end token, or raise a `StartupError` if the model cannot generate it."""
        if not eos_token or self._pooler:  # A pooling model has no reply to end.
            return None
        shown = reprlib.repr(eos_token)
        if not self._tokenizer:
            message = "the eos_token %s of the adapter %s has no effect with skip_tokenizer_init; use stop_token_ids"
            logger.warning(message, shown, reprlib.repr(name))
            return None
        token = self._tokenizer.find_token(eos_token)
        if token is None or token >= self._vocab_size:
            raise StartupError(
                f"its eos_token {shown} is not one token of the model's vocabulary, so no reply could end at it; "
                "correct or remove it in the adapter's tokenizer_config.json"
            )
        return token


def _key(request: LoRARequest) -> tuple[str, int, str]:
    return request.lora_name, request.lora_int_id, request.lora_path
