"""Finds the head, and what the model does to its result. An engine runs both apart from the rest, on fewer rows."""

import torch

from relight.core.fallback import LogitStep
from relight.fallback.judge.dataflow import Value
from relight.fallback.judge.trace import Trace
from relight.fallback.skeleton import UnfitError

WITH_A_NUMBER = "mul", "div"


def read_head(trace: Trace) -> tuple[Value, list[LogitStep]]:
    """Return the last linear layer's call, and the steps from there to the logits."""
    value, steps = trace.logits, []
    while value.op != "linear":
        operand = value.arguments.get("other")
        is_scaled = value.op in WITH_A_NUMBER and isinstance(operand, int | float)
        if len(value.inputs) != 1:  # a mere copy's second input is a write through a view
            raise _unfit(trace, value.inputs[-1] if _keeps_first_logits(value) else value)
        if is_scaled and not value.arguments.get("rounding_mode"):
            steps.append(LogitStep(value.op, operand))
        elif value.op == "tanh":
            steps.append(LogitStep("tanh"))
        elif value.op == "_to_copy":
            if steps and value.tensor.dtype == torch.float32:  # the sampler makes a last such copy itself
                steps.append(LogitStep("float"))
        elif not _keeps_first_logits(value):
            raise _unfit(trace, value)
        value = value.inputs[0]
    if len(trace.calls[value.module]) != 1 or value.tensor.shape[:-1] != (1, trace.num_tokens):
        raise _unfit(trace, value)
    return value, steps[::-1]


def _keeps_first_logits(value: Value) -> bool:
    """Say whether an operation only drops the end of a padded vocabulary, or nothing."""
    if value.op == "slice":
        return not value.arguments.get("start") and value.arguments.get("step", 1) == 1
    return value.op in ("alias", "clone", "view") and value.tensor.shape == value.inputs[0].tensor.shape


def _unfit(trace: Trace, value: Value) -> UnfitError:
    return UnfitError(
        f"its logits come from `{value.op}` in {trace.place(value.module)}, and not from one linear head that is "
        "at most scaled or capped"
    )
