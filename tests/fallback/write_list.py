"""`python -m tests.fallback.write_list` runs the sweep, and writes its verdicts at the end of the manual's page."""

import re
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

import transformers

from tests.support.architectures import ARCHITECTURES, judge
from tests.support.oracle import NEAR_TIE

PAGE = Path(__file__).parents[2] / "docs" / "fallback.md"
SERVED, REFUSED = "### Served", "### Refused"
# Each refusal goes under the first heading whose pattern it has.
REASONS = {
    "It has a convolution over tokens": r"`convolution`",
    "It mixes tokens in another way, as attention does that bypasses the interface": r"mixes tokens|never calls",
    "It does not go by the positions that it is given": r"index in the step|numbers its positions",
    "It asks more of attention than a causal mask or a window": r"to attention|attention mask|a mask of",
    "Its head is not a plain linear layer": r"its logits come from",
    "A pass depends on its size, on earlier passes, or on numbers that the host reads": r"depends on|on the host",
    "It is a draft head, which cannot run by itself": r"is a draft head",
    "It could not be built or followed without weights, or its config states no length": r"",
}


def listed(page):
    """Return the release of transformers that the page's lists are for, and their two sets of model types."""
    served, refused = page.partition(SERVED)[2].split(REFUSED)
    version = re.search(r"With transformers (\S+),", served)[1]
    return version, *({*re.findall(r"`([\w-]+)`", part)} for part in (served, refused))


def _filled(text, **indents):
    return textwrap.fill(text, 120, break_on_hyphens=False, **indents)


def _names(model_types):
    return ", ".join(f"`{each}`" for each in model_types)


def main():
    errors, refused = {}, defaultdict(list)
    for model_type in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as folder:
            error, refusal = judge(Path(folder), model_type)
        if refusal:
            refused[next(reason for reason, mark in REASONS.items() if re.search(mark, refusal))].append(model_type)
        else:
            assert error < NEAR_TIE, f"{model_type} differs from transformers by {error}"
            errors[model_type] = error
    summary = (
        f"With transformers {transformers.__version__}, {len(errors)} of {len(ARCHITECTURES)} model types are served. "
        f"The largest difference in a logprob is {max(errors.values()):.0e}."
    )
    items = [
        _filled(f"- **{reason}:** {_names(refused[reason])}", subsequent_indent="  ")
        for reason in REASONS
        if reason in refused
    ]
    parts = [SERVED, _filled(summary), _filled(_names(errors)), REFUSED, "\n".join(items)]
    PAGE.write_text(PAGE.read_text().partition(SERVED)[0] + "\n\n".join(parts) + "\n")
    print(summary)


if __name__ == "__main__":
    main()
