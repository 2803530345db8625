"""The files that commands write. Whether one can be written is found out before the work, so that none is lost."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from relight.core.errors import RelightError

RESULTS_VERSION = 1


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results to FILE.")


def check_writable(file: Path | None) -> None:
    if not file:
        return
    with writing(file):
        if file.is_dir() or not file.parent.is_dir():
            raise RelightError(f"cannot write {file}: it must be a file in a folder that exists")
        if not os.access(file if file.exists() else file.parent, os.W_OK):
            raise RelightError(f"cannot write {file}: it is not writable")


def plot_file(name: str) -> Path:
    try:
        from relight.bench.serve.plot import FORMATS
    except ImportError as error:
        raise RelightError(f"--plot needs matplotlib ({error}); install it with: pip install 'relight[plot]'") from None
    file = Path(name).expanduser()
    if file.suffix[1:].lower() not in FORMATS:
        raise RelightError(f"--plot must name a file that ends in one of {', '.join(FORMATS)}, got {name!r}")
    check_writable(file)
    return file


def save_results(file: Path | None, results: dict[str, Any]) -> None:
    if file:
        with writing(file):
            file.write_text(json.dumps({"version": RESULTS_VERSION} | results, indent=2) + "\n")


@contextmanager
def writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RelightError(f"cannot write {file}: {error.strerror}") from None
