"""When a task pauses instead of waiting, on a fake clock."""

from tfcluster.sync.queues.pace import PAUSE, Pace


def pauses(numbers, seconds_apart):
    """The pause before each item, for a task whose first attempt always fails."""
    now, found = 0.0, []
    pace = Pace(lambda: now)
    for number in numbers:
        found.append(pace.next_pause() if pace.is_contended else 0)
        now += seconds_apart
        pace.note(number)
    return found


def test_a_task_that_has_its_side_to_itself_never_pauses():
    assert set(pauses(range(100), 0.001)) == {0}


def test_nor_does_one_whose_items_are_far_apart():
    assert set(pauses(range(0, 2000, 20), 0.1)) == {0}


def test_pauses_go_on_while_many_items_pass_in_each():
    assert set(pauses(range(0, 2000, 20), PAUSE)[2:]) == {PAUSE}


def test_pauses_in_which_few_items_pass_take_a_small_part_of_the_time():
    assert 0 < sum(pauses(range(0, 3000, 3), 0.01)) < 0.02 * 10
