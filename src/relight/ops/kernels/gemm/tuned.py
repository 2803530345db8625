"""Tiles that were measured for exact shapes, which take precedence over the rules in `table`.

`tiles/sm_90.json` is for compute capability 9.0, and so on. `python -m benchmarks.tiles` writes and extends the file of
the card that it runs on. In a short step, a tile decides how much of the next kernels fits on the SMs beside it, so the
best one depends on the model around it, and no rule on M and N finds it.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import msgspec

from relight.ops.kernels import device
from relight.ops.kernels.gemm.table import Form, Tile

FOLDER = Path(__file__).with_name("tiles")


class Matrix(NamedTuple):
    form: Form
    n: int  # of one expert
    k: int
    gated: bool
    num_experts: int  # 0 if the GEMM is not grouped


class Entry(NamedTuple):
    matrix: Matrix
    min_m: int  # in a grouped GEMM, M counts the rows of all experts
    max_m: int | None
    tile: Tile

    def covers(self, m: int) -> bool:
        return self.min_m <= m <= (self.max_m or m)


def own_file() -> Path:
    return FOLDER / f"sm_{device.properties().capability}.json"


def read(file: Path) -> list[Entry]:
    return msgspec.json.decode(file.read_bytes(), type=list[Entry]) if file.exists() else []


def write(file: Path, entries: list[Entry]) -> None:
    """Write one entry to a line, in an order that keeps the differences between two versions small."""
    lines = (msgspec.json.encode(entry).decode() for entry in sorted(entries, key=lambda entry: entry[:2]))
    file.write_text("[\n" + ",\n".join(lines) + "\n]\n")


@functools.cache
def _own_entries() -> list[Entry]:
    return read(own_file())


@functools.lru_cache(maxsize=4096)
def find(m: int, form: Form, n: int, k: int, gated: bool, num_experts: int) -> Tile | None:
    """Return the tile that was measured for a GEMM with 16-bit outputs on this GPU, if there is one."""
    matrix = Matrix(form, n, k, gated, num_experts)
    return next((entry.tile for entry in _own_entries() if entry.matrix == matrix and entry.covers(m)), None)
