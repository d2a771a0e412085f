import pytest

from deltadeck import ConfigError, Retention
from deltadeck.merge.retention import last_before_nans, retained
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Checkpoint

HOUR, DAY = 3600, 86400


def at(time, timeline=1, keep=False):
    return Checkpoint(Point(timeline, time), time, time, keep, 0, 0)


def times(checkpoints, policy, in_lineage=lambda _: True):
    return [c.time for c in retained(checkpoints, in_lineage, policy, {})]


def test_by_default_five_stay_then_one_an_hour_and_one_a_day():
    listed = []
    for time in range(0, 30 * DAY + 1, 600):  # A merge after every checkpoint.
        listed = retained([*listed, at(time)], lambda _: True, Retention(), {})
    daily = range(23 * DAY, 29 * DAY, DAY)
    hourly = range(29 * DAY, 30 * DAY, HOUR)
    assert [c.time for c in listed] == [*daily, *hourly, *range(30 * DAY - 2400, 30 * DAY + 1, 600)]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Retention(keep_last=2, keep_for="0s"), [10, 90, 100]),
        (Retention(keep_last=1, keep_for="25s"), [10, 80, 90, 100]),
        (Retention(keep_last=1, keep_every="40s"), [0, 10, 40, 80, 100]),
        (Retention(keep_last=1, keep_every="40s", keep_for="1m"), [10, 40, 80, 100]),
    ],
)
def test_a_policy_thins_all_but_kept_saves(policy, expected):
    assert times([at(time, keep=time == 10) for time in range(0, 101, 10)], policy) == expected


def test_the_head_of_an_abandoned_timeline_stays_for_a_week_after_the_rollback():
    def in_lineage(point):
        return point.timeline == 2

    policy = Retention(keep_last=1, keep_for="0s")
    listed = retained([at(1), at(2), at(50 * DAY, 2)], in_lineage, policy, {})
    assert times([*listed, at(57 * DAY, 2)], policy, in_lineage) == [2, 57 * DAY]
    assert times([*listed, at(58 * DAY, 2)], policy, in_lineage) == [58 * DAY]


def test_only_a_tables_first_nan_in_the_lineage_pins_a_checkpoint():
    lineage = [Point(2, seq) for seq in range(1, 6)]
    marks = [(Point(2, 5), "a"), (Point(2, 3), "a"), (Point(1, 2), "b")]
    rolled_back = {"c": (Point(1, 1), Point(1, 2))}
    nans = last_before_nans(rolled_back, marks, lineage, lineage.__contains__)
    assert nans == {"a": (Point(2, 2), Point(2, 3))}


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"keep_every": "hourly"}, {"keep_for": 7}])
def test_a_malformed_policy_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Retention(**options)
