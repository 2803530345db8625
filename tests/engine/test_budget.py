from unittest.mock import Mock

import pytest

from relight.core.messages import Activate
from relight.engine.scheduler.budget import Budget
from tests.support.engines import LocalEngine


def test_the_budget_halves_grows_back_and_waits_longer_when_growing_fails():
    now = [0.0]
    budget = Budget(1024, lambda: now[0])

    def after(seconds):
        now[0] += seconds
        return budget.tokens

    budget.shrink(600)
    budget.shrink(300)
    assert [after(0), after(1), after(1), after(1)] == [150, 300, 600, 1024]
    budget.shrink(1024)
    assert [after(1), after(1)] == [512, 1024]
    after(3600)
    budget.shrink(1)
    assert [after(0), after(1)] == [1, 2]


def test_the_first_steps_after_a_take_over_are_short():
    now = [5.0]
    budgets = [Budget(size, lambda: now[0]) for size in (512, 8192)]
    for budget in budgets:
        budget.ease_in()
    assert [budget.tokens for budget in budgets] == [256, 1024]
    now[0] += 0.2
    assert [budget.tokens for budget in budgets] == [512, 8192]


@pytest.mark.parametrize(("takes_over", "tokens"), [(False, 512), (True, 256)])
def test_only_an_engine_that_takes_over_begins_with_short_steps(tiny, takes_over, tokens):
    local = LocalEngine(tiny, kv_cache_tokens=1024)
    local.scheduler.budget = Budget(512, lambda: 5.0)
    local.engine._execute(Activate(takes_over=takes_over), Mock())
    assert local.scheduler.budget.tokens == tokens
