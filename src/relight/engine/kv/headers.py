"""The headers of one tier's blocks, in a keeper's host memory, from which the next engine rebuilds the index.

A header states a fact that never changes: that the block with some serial number holds, up to the end of some span, the
tokens of some key. So none is ever cleared. Once its pages are reused, their checksums no longer name that number.
"""

import struct
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FIELDS = struct.Struct("<qHH32s")  # the serial number, the group, the span and the key
# The same fields for NumPy, and the CRC that follows them.
RECORD = np.dtype([("serial", "<i8"), ("group", "<u2"), ("span", "<u2"), ("key", "V32"), ("crc", ">u4")])
HEADER_BYTES = RECORD.itemsize


class Header(NamedTuple):
    serial: int
    group: int
    span: int
    key: bytes


class HeaderTable:
    """Has a header for each span of each block's first page.

    `standing` has each block's place in the order of eviction. Nothing checks it, since no output depends on it.
    """

    def __init__(self, headers: NDArray[np.uint8], standing: NDArray[np.int64]) -> None:
        self.standing = standing
        self._headers = headers  # [pages, spans, HEADER_BYTES]
        self._bytes = headers.reshape(-1).data
        self._num_spans = headers.shape[1]

    def write(self, page: int, header: Header) -> None:
        fields, start = FIELDS.pack(*header), (page * self._num_spans + header.span) * HEADER_BYTES
        self._bytes[start : start + HEADER_BYTES] = fields + zlib.crc32(fields).to_bytes(4)

    def copy_from(self, other: "HeaderTable", source: int, target: int) -> None:
        self._headers[target] = other._headers[source]

    def read(self, pages: NDArray[np.int64], serials: NDArray[np.int64]) -> NDArray[np.void]:
        """Return the undamaged headers of these pages that have the pages' serial numbers, as `RECORD`s."""
        which, spans = np.nonzero(self._headers.view(RECORD)["serial"][pages, :, 0] == serials[:, None])
        found = self._headers[pages[which], spans]
        fields = found[:, : FIELDS.size].view(f"V{FIELDS.size}")[:, 0].tolist()
        headers: NDArray[np.void] = found.view(RECORD)[:, 0]
        return headers.compress(headers["crc"] == list(map(zlib.crc32, fields)))


class Headers(NamedTuple):
    device: HeaderTable
    host: HeaderTable
