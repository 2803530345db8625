"""Finds the end of a string in the formats that escape nothing, where a string may hold the format's own markers."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

from relight.text.formats.base import TaggedFormat
from relight.text.formats.json_values import dumps
from relight.text.formats.reader import MalformedError, Reader, Reading
from relight.text.formats.tool import Call, properties_of

# What follows a marker that could end a string: more of the arguments, their end, or neither.
Sequel = Literal["more", "end", None]


class UnescapedFormat(TaggedFormat):
    closer: str  # of a call
    string_starts: tuple[str, ...]  # One of these precedes each string.
    inner_call: tuple[str, str]  # the markers that no call lacks, at its start and its end
    next_parameter: re.Pattern[str]  # how a parameter begins, with its name as the group

    @abstractmethod
    def read_head(self, reader: Reader) -> Reading[str]:
        """Read a call from the start of `inner_call` up to its first value or its end, and return the tool's name."""

    @abstractmethod
    def read_sequel(self, reader: Reader) -> Reading[Sequel]:
        """Read as much as it takes to tell what follows a value."""

    def read_string(self, reader: Reader, end_marker: str) -> Reading[str]:
        """Read a string up to the first `end_marker` after which the call can go on.

        A call within the string is passed over as a whole. So a string that was cut off finds no end in the calls
        after it, and does not swallow them. An end of the call that mere text follows is doubtful: it counts unless
        another end comes before any other string begins.
        """
        start, depth, doubtful = reader.at, 0, None
        while marker := (yield from reader.find(end_marker, *self.inner_call)):
            end = reader.at
            since_doubtful = "" if doubtful is None else reader.text[doubtful + 1 : end + len(marker)]
            if any(each in since_doubtful for each in self.string_starts):
                break
            if marker == self.inner_call[1]:
                depth = max(depth - 1, 0)
            elif marker != end_marker:
                depth += bool((yield from reader.attempt(self.read_head(reader))))
            elif not depth:
                reader.at += len(marker)
                sequel = yield from reader.attempt(self.read_sequel(reader))
                if sequel == "more" or (sequel and (yield from self._sees_no_text(reader))):
                    return _take(reader, start, end, end_marker)
                if sequel and doubtful is None:
                    doubtful = end
            reader.at = end + len(marker)
        if doubtful is None:
            raise MalformedError
        return _take(reader, start, doubtful, end_marker)

    def checked_call(self, reader: Reader, name: str, values: Mapping[str, Any]) -> Call:
        """Return a call, unless a string has lost its end marker and so holds a parameter that the call lacks."""
        declared = properties_of(reader.tools[name].parameters) if name in reader.tools else {}
        for value in values.values():
            if isinstance(value, str):
                before, _, rest = value.partition(self.inner_call[0])
                keys = self.next_parameter.findall(before + rest.rpartition(self.inner_call[1])[2])
                if any(key in declared and key not in values for key in keys):
                    raise MalformedError
        return Call(name, dumps(values))

    def _sees_no_text(self, reader: Reader) -> Reading[bool]:
        yield from reader.skip(self.closer, or_cut=True)
        return (yield from reader.sees(*self.openers, or_cut=True))


def _take(reader: Reader, start: int, end: int, end_marker: str) -> str:
    reader.at = end + len(end_marker)
    return reader.text[start:end]
