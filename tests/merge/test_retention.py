import pytest
from msgspec.structs import replace

from deltadeck import ConfigError, Retention
from deltadeck.merge.retention import retained
from deltadeck.store.catalog.lineage import Findings, Lineage
from deltadeck.store.format import keys
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import Timeline
from deltadeck.store.format.records import Checkpoint

HOUR, DAY = 3600, 86400


def at(time, timeline=1, keep=False):
    return Checkpoint(Point(timeline, time), time, time, keep, 0, 0)


def times(checkpoints, policy, in_lineage=lambda _: True):
    return [c.time for c in retained(checkpoints, in_lineage, policy)]


def test_by_default_five_stay_then_one_an_hour_and_one_a_day():
    listed = []
    for time in range(0, 30 * DAY + 1, 600):  # A merge after every checkpoint.
        listed = retained([*listed, at(time)], lambda _: True, Retention())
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
    listed = retained([at(1), at(2), at(50 * DAY, 2)], in_lineage, policy)
    assert times([*listed, at(57 * DAY, 2), at(58 * DAY, 2)], policy, in_lineage) == [2, 58 * DAY]
    assert times([*listed, at(58 * DAY, 2), at(59 * DAY, 2)], policy, in_lineage) == [59 * DAY]


@pytest.mark.parametrize("jump", [365 * DAY, -1000 * DAY])
@pytest.mark.parametrize("stays", [False, True], ids=["one wrong clock", "for good"])
def test_a_jump_in_time_drops_none_of_the_hourly_and_daily_history(jump, stays):
    start, listed = 2000 * DAY, []
    for time in range(start, start + 10 * DAY + 1, HOUR):
        listed = retained([*listed, at(time)], lambda _: True, Retention())
    history = {checkpoint.point for checkpoint in listed[1:]} - {at(time - DAY).point}
    for later in range(time + 1, time + 9):
        shifted = replace(at(later), time=later + jump * (stays or later == time + 1))
        listed = retained([*listed, shifted], lambda _: True, Retention())
        assert history <= {checkpoint.point for checkpoint in listed}


@pytest.mark.parametrize(("mode", "expected"), [("max", [2, 4, 6]), ("min", [1, 5, 6])])
def test_the_best_stay_and_a_metric_that_is_not_finite_is_never_among_them(mode, expected):
    scores = [0.1, 0.9, float("nan"), 0.8, 0.2, float("inf")]
    listed = [replace(at(n), metrics={"auc": auc}) for n, auc in enumerate(scores, 1)]
    policy = Retention(keep_last=1, keep_for="0s", keep_best=2, by="auc", mode=mode)
    assert times(listed, policy) == expected


def test_only_a_tables_first_nan_in_the_lineage_counts_and_a_mask_is_finite():
    timelines = {1: Timeline(1, 1, None), 2: Timeline(2, 1, Point(1, 1))}
    marks = [("inf", 1, 1, "mask"), ("nan", 1, 2, "b"), ("nan", 2, 3, "a"), ("finite", 2, 4, "a")]
    marks += [("nan", 2, 5, "a")]
    listing = [keys.values(kind, Point(line, seq), table, 0) for kind, line, seq, table in marks]
    findings = Findings([], listing, Point(0, 0))
    assert findings.onsets(Lineage(Point(2, 5), timelines)) == {Point(1, 1), Point(2, 3)}
    finite = [findings.finite(Lineage(Point(2, seq), timelines)) for seq in range(2, 6)]
    assert finite == [True, False, True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_every": "hourly"},
        {"keep_for": 7},
        {"keep_best": 3},
        {"by": "auc"},
        {"mode": "highest"},
    ],
)
def test_a_malformed_policy_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Retention(**options)
