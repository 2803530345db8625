from relight.front.supervise.backoff import Backoff


def test_the_wait_doubles_up_to_a_limit_and_starts_anew_after_a_reset(monkeypatch):
    now, backoff = [1000.0], Backoff()
    monkeypatch.setattr("relight.front.supervise.backoff.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def wait():
        backoff.fail()
        began = now[0]
        while not backoff.over:
            now[0] += 0.25
        return now[0] - began

    assert [wait() for _ in range(9)] == [0, 0.25, 0.5, 1, 2, 4, 8, 10, 10]
    backoff.reset()
    assert wait() == 0
