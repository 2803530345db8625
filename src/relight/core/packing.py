"""Sends what several records share to an engine once.

The samples of a request have the same prompt, and the requests of a call have the same token rules. Either may be
large, so a record travels without them and names them by key. The engine's sequences then share one copy of each.
So it is with images, which are the same if their hashes are.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from relight.core.images import Image, ImageSpan
from relight.core.messages import PackedRecord, Submit, TokenRules
from relight.core.record import Record, Sampling

RULE_FIELDS = TokenRules.__struct_fields__
NO_RULES = {name: getattr(TokenRules(), name) for name in RULE_FIELDS}
_rules_of = operator.attrgetter(*RULE_FIELDS)


def rules_identity(sampling: Sampling) -> Hashable:
    """Return a value that is equal for two records if, and only while, their token rules are the very same objects."""
    return tuple(map(id, _rules_of(sampling)))


@dataclass(slots=True)
class _Part:
    """A prompt, an image or a set of token rules that the engine holds under `key`."""

    key: int
    value: object  # holding it keeps its identity from being given to another object
    num_records: int = 0


class RecordPacker:
    """Packs the front's records for one engine. Two records share a part if they refer to the very same objects."""

    def __init__(self) -> None:
        self._parts: dict[Hashable, _Part] = {}  # those that the engine has, by identity
        self._identities: dict[int, list[Hashable]] = {}  # of each record's parts
        self._unused: set[Hashable] = set()
        self._keys = itertools.count()

    def submit(self, records: list[Record], send: Callable[[Submit], None]) -> None:
        """Send the records, with the parts that the engine lacks. If `send` raises, they count as not sent."""
        message = Submit([])
        added: dict[Hashable, _Part] = {}
        identities: dict[int, list[Hashable]] = {}
        for record in records:
            prompt_id, rules_id = id(record.prompt), rules_identity(record.sampling)
            identities[record.id] = [prompt_id, rules_id]
            prompt = self._parts.get(prompt_id) or added.get(prompt_id)
            if prompt is None:
                prompt = added[prompt_id] = _Part(next(self._keys), record.prompt)
                message.prompts[prompt.key] = record.prompt
            rules = self._parts.get(rules_id) or added.get(rules_id)
            if rules is None:
                values = _rules_of(record.sampling)
                rules = added[rules_id] = _Part(next(self._keys), values)
                message.rules[rules.key] = TokenRules(*values)
            spans = []
            for span in record.images:
                identities[record.id].append(span.image.hash)
                image = self._parts.get(span.image.hash) or added.get(span.image.hash)
                if image is None:
                    image = added[span.image.hash] = _Part(next(self._keys), None)
                    message.images[image.key] = span.image
                spans.append((span.start, image.key))
            bare = replace(record, prompt=[], images=(), sampling=replace(record.sampling, **NO_RULES))
            message.records.append(PackedRecord(bare, prompt.key, rules.key, spans))
        used = list(itertools.chain.from_iterable(identities.values()))
        # Forgotten before the message is sent: a part that the engine keeps in vain does less harm than a missing one.
        dropped = self._unused.difference(used)
        self._unused -= dropped
        message.dropped = [self._parts.pop(identity).key for identity in dropped]

        send(message)

        self._unused.clear()
        self._parts.update(added)
        for identity in used:
            self._parts[identity].num_records += 1
        self._identities.update(identities)

    def send_ahead(self, prompts: Iterable[list[int]], send: Callable[[Submit], None]) -> None:
        """Send the prompts of records that are to follow. Those that the next message does not use are dropped."""
        new = {id(prompt): prompt for prompt in prompts if id(prompt) not in self._parts}
        keys = {identity: next(self._keys) for identity in new}
        send(Submit([], prompts={keys[identity]: prompt for identity, prompt in new.items()}))
        self._parts.update((identity, _Part(keys[identity], prompt)) for identity, prompt in new.items())
        self._unused.update(new)

    def release(self, record_id: int) -> None:
        """Note that a record has left the engine. Parts that no record uses are dropped with the next message."""
        for identity in self._identities.pop(record_id, ()):
            part = self._parts[identity]
            part.num_records -= 1
            if not part.num_records:
                self._unused.add(identity)


class RecordUnpacker:
    """Restores whole records in the engine, and keeps the shared parts until the front drops them."""

    def __init__(self) -> None:
        self._prompts: dict[int, list[int]] = {}
        self._rules: dict[int, dict[str, object]] = {}
        self._images: dict[int, Image] = {}

    def unpack(self, message: Submit) -> list[Record]:
        for key in message.dropped:
            self._prompts.pop(key, None)
            self._rules.pop(key, None)
            self._images.pop(key, None)
        self._prompts.update(message.prompts)
        self._images.update(message.images)
        for key, rules in message.rules.items():
            self._rules[key] = {name: getattr(rules, name) for name in RULE_FIELDS}
        return [self._complete(packed) for packed in message.records]

    def _complete(self, packed: PackedRecord) -> Record:
        sampling = replace(packed.record.sampling, **self._rules[packed.rules_key])
        images = tuple([ImageSpan(start, self._images[key]) for start, key in packed.images])
        return replace(packed.record, prompt=self._prompts[packed.prompt_key], images=images, sampling=sampling)
