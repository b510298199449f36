from puna.engine.phase_timer import _IntervalUnion


def test_overlapping_time_is_counted_once_and_idle_time_never():
    union = _IntervalUnion()

    for start, end in [(1, 3), (2, 3), (1, 4), (2, 2), (10, 12)]:
        union.add_interval(start, end)

    assert union.seconds == 5
