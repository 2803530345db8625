"""How a benchmark's drafts fared, under the keys of vLLM's results."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

COUNTS = "drafts", "draft_tokens", "accepted_tokens"
SERIES = re.compile(
    rf"^vllm:spec_decode_num_({'|'.join(COUNTS)})_total(?:\{{.*\}})? +(\d+(?:\.\d*)?(?:[eE]\+?\d\d?)?)(?!\S)",
    re.MULTILINE,
)


def read_counts(metrics: str) -> dict[str, int]:
    """From the text of `/metrics`, summed over a server's engines."""
    counts: Counter[str] = Counter()
    for name, value in SERIES.findall(metrics):
        counts[name] += int(float(value))
    return dict(counts)


def acceptance(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, float]:
    """Empty if nothing was drafted in between, or if the counts are missing or have started anew."""
    if not all(name in before and after.get(name, -1) >= before[name] for name in COUNTS):
        return {}
    drafts, drafted, accepted = (after[name] - before[name] for name in COUNTS)
    if not (drafts and drafted):
        return {}
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_acceptance_length": 1 + accepted / drafts,  # the model adds a token of its own to each draft
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": drafted,
        "spec_decode_accepted_tokens": accepted,
    }


def describe_acceptance(result: Mapping[str, Any]) -> str | None:
    if "spec_decode_acceptance_rate" not in result:
        return None
    return (
        "{spec_decode_acceptance_rate:.1f}% of {spec_decode_draft_tokens:,} drafted tokens, "
        "{spec_decode_acceptance_length:.2f} output tokens a draft"
    ).format_map(result)
