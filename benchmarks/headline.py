"""Measures the headline rows into one file, from which the table in docs/performance.md is made.

    python -m benchmarks.headline                             # every row
    python -m benchmarks.headline llama-1b llama-8b/prefill   # a shape's rows, and one row
    python -m benchmarks.headline --json after.json --compare before.json
    python -m benchmarks.headline --write-table               # measures nothing

A row that is measured replaces its entry in the file, and the other entries stay. Each has its commit and its card.
With --compare, it exits with status 1 if a row is more than 1% slower than in that file.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "benchmarks/h100/headline.json", ROOT / "docs/performance.md"
TABLE = re.compile(r"^\| Shape \| Workload \| Relight \|.*\n(?:\|.*\n)+", re.M)
TOLERANCE = 0.01
ROWS = {  # with the peer's figure, if it has one; the page says how those were measured
    "llama-8b/single": 159,
    "llama-8b/batch": 8409,
    "llama-8b/prefill": 39300,
    "llama-8b/long": 1.49,
    "llama-8b/agents": None,
    "llama-8b/samples": None,
    "llama-1b/single": 675,
    "llama-1b/batch": 28445,
    "qwen3-30b-a3b/single": None,
    "qwen3-30b-a3b/batch": None,
    "qwen3-30b-a3b/prefill": None,
    "qwen3.8-27b/single": None,
    "qwen3.8-27b/prefill": None,
    "qwen3.6-35b-a3b/single": None,
    "qwen3.6-35b-a3b/batch": None,
    "gemma4-31b/single": None,
    "gemma4-26b-a4b/single": None,
    "gpt-oss-20b/single": None,
    "gpt-oss-20b/batch": None,
}


def select(names: list[str]) -> dict[str, list[str]]:
    """Return the workloads to run for each shape. A name is a row or a shape, and no name means every row."""
    if unknown := set(names) - {*ROWS, *(row.split("/")[0] for row in ROWS)}:
        sys.exit(f"there is no row {min(unknown)}; the rows are {', '.join(ROWS)}")
    workloads: dict[str, list[str]] = {}
    for row in ROWS:
        shape, workload = row.split("/")
        if not names or row in names or shape in names:
            workloads.setdefault(shape, []).append(workload)
    return workloads


def measure(shape: str, workloads: list[str], runs: int) -> dict[str, dict]:
    """Run `relight bench offline` in a process of its own, which leaves the card free for the next shape."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        flags = [f"--shape={shape}", f"--runs={runs}", f"--json={file}", "--workload", *workloads]
        flags.append("--num-speculative-tokens=0")  # A head with random weights would only cost time.
        subprocess.run([sys.executable, "-m", "relight", "bench", "offline", *flags], check=True)
        return {f"{shape}/{result['workload']}": result for result in json.loads(file.read_text())["results"]}


def current_commit() -> str:
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or sys.exit("git cannot name this tree's commit; give it with --commit")


def slower_rows(after: dict[str, dict], before: dict[str, dict]) -> list[str]:
    """Print each row's speed against `before`, and return the rows that are slower by more than the tolerance."""
    slower = []
    for row, result in after.items():
        if row not in before or before[row]["device"] != result["device"]:
            sys.exit(f"{row} was not measured on {result['device']} before, so it cannot be compared")
        ratio = result["figure"] / before[row]["figure"]
        speed = 1 / ratio if result["unit"] == "seconds" else ratio
        print(f"{row}: {speed - 1:+.1%} in speed since {before[row]['commit']}")
        if speed < 1 - TOLERANCE:
            slower.append(row)
    return slower


def make_table(results: dict[str, dict]) -> str:
    """Make the table of the rows that have been measured."""
    if not results:
        sys.exit("the file has no rows for the table; measure some first")
    lines = ["| Shape | Workload | Relight | Peer | Limit |", "|---|---|---|---|---|"]
    for row in filter(results.__contains__, ROWS):
        result, peer = results[row], ROWS[row]
        unit, form = "tokens/s", ".1f" if result["figure"] < 100 else ",.0f"
        if result["unit"] == "seconds":
            unit, form = "s", ".2f"
        figures = f"{result['figure']:{form}} {unit}", f"{peer:{form}}" if peer else "", f"{result['limit']:{form}}"
        lines.append(f"| `{result['model']}` | `{result['workload']}` | {' | '.join(figures)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"A shape, or one of {', '.join(ROWS)}.")
    parser.add_argument("--json", type=Path, default=RESULTS, metavar="FILE", help="Default: %(default)s.")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="Take the median of N runs. Default: 3.")
    parser.add_argument("--commit", help="The commit to note, for a copy of the tree without its history.")
    parser.add_argument("--compare", type=Path, metavar="FILE", help="An earlier file, from the same card.")
    parser.add_argument("--write-table", action="store_true", help="Make the page's table from the file.")
    arguments = parser.parse_args()
    results = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    if arguments.write_table:
        if arguments.rows or arguments.compare:
            parser.error("--write-table measures nothing, so it takes no ROW and no --compare")
        PAGE.write_text(TABLE.sub(make_table(results), PAGE.read_text(), count=1))
        return

    before = arguments.compare and json.loads(arguments.compare.read_text())
    origin = {"commit": arguments.commit or current_commit(), "torch": version("torch"), "triton": version("triton")}
    measured: dict[str, dict] = {}
    for shape, workloads in select(arguments.rows).items():
        measured |= {row: result | origin for row, result in measure(shape, workloads, arguments.runs).items()}
        arguments.json.write_text(json.dumps(results | measured, indent=1) + "\n")
    if arguments.compare and (slower := slower_rows(measured, before)):
        sys.exit(f"more than {TOLERANCE:.0%} slower: {', '.join(slower)}")


if __name__ == "__main__":
    main()
