import gc

from relight.core.collector import NEVER, full_collections_deferred


def test_full_collections_come_back_in_whatever_order_two_callers_end():
    before = gc.get_threshold()
    for order in (0, 1), (1, 0):
        callers = [full_collections_deferred() for _ in order]
        for caller in callers:
            caller.__enter__()
        assert gc.get_threshold() == (*before[:2], NEVER)
        for index in order:
            callers[index].__exit__(None, None, None)
        assert gc.get_threshold() == before
