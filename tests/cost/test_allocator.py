"""The caching allocator's rules, on requests that can be followed by hand."""

from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from shapecheck.cost.allocator import MIB, Request, Schedule


def room(*requests, capacity=0, turns=1):
    scaled = [Request(int(size * MIB), *rest) for size, *rest in requests]
    return Schedule(scaled).reserved(capacity * MIB, turns) / MIB


def test_each_size_of_block_has_its_size_of_segment():
    assert [room((size, 0, None)) for size in (0.5, 3, 10.5, 30)] == [2, 20, 12, 30]


def test_unused_segments_are_released_before_it_runs_out():
    assert room((100, 0, 1), (150, 2, 3)) == 150


def test_a_segment_that_holds_one_block_cannot_be_released():
    assert room((100, 0, 1), (4, 2, None), (98, 3, 4)) == 198


def test_freed_neighbours_merge():
    assert room((100, 0, 1), (4, 2, None), (40, 3, 5), (50, 4, 6), (96, 7, 8)) == 100


def test_cudnn_does_without_a_workspace_that_it_cannot_get():
    assert room((100, 0, None), (50, 1, 2, True), capacity=120) == 120
    assert room((100, 0, None), (50, 1, 2, False), capacity=120) == 150


def test_what_the_first_turn_keeps_is_in_the_way_of_the_second():
    step = (100, 0, 1), (4, 2, None)
    assert (room(*step), room(*step, turns=2)) == (100, 200)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 200 * MIB), st.integers(1, 20)), min_size=1, max_size=20))
def test_the_room_holds_the_peak(sizes_and_lives):
    requests = [
        Request(size, 100 * index, 100 * (index + life) - index - 1)
        for index, (size, life) in enumerate(sizes_and_lives)
    ]
    changes = sorted([(r.born, r.size) for r in requests] + [(r.died, -r.size) for r in requests])
    peak = max(accumulate(change for _, change in changes))
    assert peak <= Schedule(requests).reserved(0, 2) <= 2 * sum(r.size + 20 * MIB for r in requests)


def test_fits_agrees_with_the_room_that_is_reserved():
    schedule = Schedule([Request(30 * MIB, 0, 2, per_sample=True), Request(50 * MIB, 1, None)])
    assert schedule.reserved(0, scale=2) == 110 * MIB
    assert schedule.fits(110 * MIB, scale=2)
    assert not schedule.fits(109 * MIB, scale=2)
