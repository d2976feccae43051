"""Windows in time and decay, against a fresh weighted solve on the rows that should be held."""

import pickle
import re
import warnings
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from cfsm_sklearn.modules import Linear
from tests.helpers import KINDS, flat_weights, make_data, make_model, reloaded, true_gap

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = make_data("binary", 400, 3)
DAYS = np.datetime64("2024-01-01") + np.arange(400) // 4
NOON = datetime(2024, 3, 31, 12, tzinfo=UTC)  # Berlin's clocks went forward that morning
BERLIN = NOON.astimezone(ZoneInfo("Europe/Berlin"))


def add(model, rows, times=None, **options):
    times = DAYS[rows] if times is None else times
    ids = np.arange(len(X))[rows]
    return model.partial_fit(X[rows], Y[rows], sample_ids=ids, timestamps=times, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "window",
    [{"max_age": 300}, {"half_life": 40}, {"max_age": 300, "half_life": 90, "max_samples": 250}],
    ids=["max_age", "half_life", "all three"],
)
@pytest.mark.cluster
def test_late_and_unordered_rows_that_drift_are_held_and_weighed_by_age(kind, window, storage):
    rng, (X, y) = np.random.default_rng(0), make_data(kind, 900)
    times, weight = np.arange(900) - rng.exponential(90, 900).round(), rng.lognormal(size=900)
    X[:, 0] *= np.cos(times / 150)
    model, held = make_model(kind, **window), np.arange(0)
    for new in np.split(np.arange(900), [200, 201, 330, 400, 600, 610, 800]):
        model.partial_fit(X[new], y[new], None, weight[new], sample_ids=new, timestamps=times[new])
        offered = np.r_[held, new]
        held = offered[times[offered] >= times[offered].max() - window.get("max_age", np.inf)]
        held = held[-window.get("max_samples", 900) :]
        assert model.history_[-1]["n_expired"] == len(offered) - len(held)
        if new[0] in (330, 610):  # now goes back, and the rows that have expired stay out
            newest = held[np.argsort(times[held])[-40:]]
            model, held = model.partial_unfit(sample_ids=newest), np.setdiff1d(held, newest)
        if new[0] == 400:
            model = reloaded(model).partial_unfit(before=350)
            held = held[times[held] >= 350]
        assert model.sample_ids_.tolist() == held.tolist()
        decay = 0.5 ** ((times[held].max() - times[held]) / window.get("half_life", np.inf))
        assert true_gap(model, X[held], y[held], weight[held] * decay) <= 1e-4


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_ten_thousand_half_lives_pass_and_can_be_taken_back(kind):
    (X, y), times = make_data(kind, 20_000, 2), np.arange(20_000) / 2
    model = make_model(kind, half_life=1, alpha=0.01)

    def check(stop):
        last = slice(stop - 150, stop)  # the rest weigh 2 ** -75 in all
        assert true_gap(model, X[last], y[last], 0.5 ** (times[stop - 1] - times[last])) <= 1e-4

    for start, stop in zip(ends := [0, *range(200, 500, 20), 9000, 20_000], ends[1:], strict=False):
        new = np.arange(start, stop)
        model.partial_fit(X[new], y[new], sample_ids=new, timestamps=times[new])
        check(stop)
    model.partial_unfit(sample_ids=np.arange(300, 20_000))
    check(300)
    assert_array_equal(model.held_rows().sample_weight, np.ones(300))


@pytest.mark.parametrize(
    "noon",
    [
        NOON,
        BERLIN,
        "2024-03-31T08:00-04:00",
        pd.Timestamp(BERLIN),
        [BERLIN, pd.Timestamp(NOON).as_unit("ns")],
        *(pd.Series([BERLIN] * 2).dt.as_unit(unit) for unit in ("s", "ns")),
        pd.DatetimeIndex([BERLIN] * 2),
        pd.Series([BERLIN] * 2, dtype="category"),
        pd.Series([NOON] * 2, dtype=pd.ArrowDtype(pa.timestamp("ms", "Asia/Tokyo"))),
        pl.Series([NOON] * 2).dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ms"),
        pa.array([BERLIN] * 2),
    ],
    ids=lambda noon: type(noon).__name__,
)
@pytest.mark.parametrize(
    "first", ["2024-03-30T00Z", pd.Timestamp("2024-03-30T00:00:00.000000001Z")]
)
def test_one_instant_in_any_unit_or_zone_is_one_time(first, noon):
    model = add(add(make_model("binary"), slice(2), first), slice(2, 4), noon)
    assert (model.held_rows().timestamps[2:] == NOON).all()
    add(model, slice(4, 6), [NOON - timedelta(microseconds=1), NOON + timedelta(1)])
    assert model.partial_unfit(before=BERLIN).sample_ids_.tolist() == [2, 3, 5]
    with pytest.raises(ValueError, match="has a time zone, but the times held came without"):
        add(add(make_model("binary"), slice(2)), slice(2, 4), noon)


@pytest.mark.parametrize("naive", ["2024-04-01", date(2024, 4, 1), DAYS[0], datetime(2024, 4, 1)])
def test_a_time_with_no_zone_is_refused_among_times_with_one(naive):
    first = add(make_model("binary"), slice(2), BERLIN)
    for model in (reloaded(first), clone(first).fit(**first.held_rows())):
        with pytest.raises(ValueError, match="timestamps has no time zone"):
            add(model, slice(2, 4), naive)
        with pytest.raises(ValueError, match="before has no time zone"):
            model.partial_unfit(before=naive)
        with pytest.raises(ValueError, match="zone in row 1, and none in row 0"):
            model.fit(X[:2], Y[:2], timestamps=[naive, BERLIN])
        assert add(model, slice(2, 4), NOON).n_samples_ == 4


@pytest.mark.parametrize(
    "span",
    [
        *("2W", "2 weeks", "14D", "13 days 24h", "P14D", "P2W", "336:00:00", "20160m"),
        *(timedelta(14), pd.Timedelta("14D"), np.timedelta64(2, "W"), pd.offsets.Day(14)),
        *(str(timedelta(14)), str(pd.Timedelta("14D")), pd.Timedelta("14D").isoformat()),
    ],
)
def test_a_row_exactly_max_age_old_stays(span):
    assert add(make_model("binary", max_age=span), slice(100)).sample_ids_[0] == 40


def test_nanoseconds_as_integers_keep_every_digit():
    times = 1_700_000_000_000_000_000 + np.arange(100)
    model = add(make_model("binary", max_age=59, half_life=16), slice(100), times)
    assert_array_equal(model.held_rows().timestamps, times[40:], strict=True)
    assert true_gap(model, X[40:100], Y[40:100], 2 ** (np.arange(60) / 16)) <= 1e-4


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (None, "need timestamps too"),
        ([date(2024, 2, 1), None], "missing in 1 of 2 rows; the first is row 1"),
        (pd.Series(pd.to_datetime(["2024-02-01", None], utc=True)), "first is row 1"),
        (pl.Series([None, date(2024, 2, 1)]), "first is row 0"),
        (np.ma.array(DAYS[:2], mask=[0, 1]), "first is row 1"),
        ([pd.NA, pd.NaT], "missing in 2 of 2"),
        (["01/02/2024"] * 2, "not an ISO 8601 date"),
        ([20240201, 20240202], "has numbers, but the rows held have dates"),
        ([date(2024, 2, 1), 5], "all dates and datetimes, or all numbers"),
        (DAYS[:3], "timestamps has 3"),
        (DAYS[:2] - DAYS[0], "got dtype timedelta64"),
    ],
)
def test_a_missing_or_unreadable_time_is_refused(times, message):
    before = pickle.dumps(model := add(make_model("binary"), slice(40)))
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X[:2], Y[:2], sample_ids=[0, 1], timestamps=times)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("name", ["max_age", "half_life"])
@pytest.mark.parametrize(
    ("span", "times", "message"),
    [
        ("90D", None, "needs every row's time"),
        (90, DAYS, "Give it with its unit"),
        ("90D", np.arange(400), "Give it as a number"),
        (1, np.r_[np.nan, np.arange(399)], "first is row 0"),
        *(
            (span, DAYS, "no fixed length")
            for span in ("3M", "1Y", "90", "P3M", "P0.5D", "1,5D", "", 0, np.timedelta64(1, "M"))
        ),
    ],
)
def test_a_span_must_suit_the_times(name, span, times, message):
    with pytest.raises(ValueError, match=message):
        make_model("binary", **{name: span}).fit(X, Y, timestamps=times)


def test_rows_without_times_take_none_later():
    model = make_model("binary").fit(X, Y)
    with pytest.raises(ValueError, match="added without timestamps"):
        add(model, slice(2))
    with pytest.raises(ValueError, match="added without timestamps"):
        model.partial_unfit(before="2024-01-01")


@pytest.mark.parametrize("year", ["2025", "2042", "2204"])
@pytest.mark.parametrize("n_wrong", [1, 8, 40])
@pytest.mark.parametrize("max_age", ["3D", "60D", "400D"])
def test_a_jump_that_would_expire_rows_is_refused_until_they_are_removed(max_age, n_wrong, year):
    model, times = add(make_model("binary", max_age=max_age), slice(360)), DAYS.copy()
    before, times[-n_wrong:] = pickle.dumps(model), f"{year}-04-05"
    with pytest.raises(ValueError, match=rf"{year}-04-05.* looks like a mistake") as refusal:
        add(model, slice(360, 400), times[360:])
    assert pickle.dumps(model) == before
    model.partial_unfit(before=re.search("before='(.*)'", str(refusal.value))[1])
    with warnings.catch_warnings(action="ignore"):
        add(model, slice(360, 400), times[360:])
    kept = times >= times.max() - pd.Timedelta(max_age)
    assert_array_equal(model.sample_ids_, np.flatnonzero(kept))
    with pytest.warns(UserWarning, match=f"{year}-04-05.*Is it a mistake"):
        assert model.fit(X, Y, timestamps=times).n_samples_ == kept.sum()


@pytest.mark.parametrize(
    ("held", "max_age", "later"),
    [
        (np.datetime64("2024-12-31"), "365D", "2026-01-01"),
        (np.datetime64("2020-01-01") + 5 * np.arange(400), "1826D", "2026-06-20"),
        (DAYS, "7D", "2024-05-10"),
        (1.7e9 + np.arange(400), 86_400, 1.7e12),
    ],
    ids=["one time held", "a year of five", "a month", "milliseconds for seconds"],
)
def test_other_jumps_are_refused(held, max_age, later):
    model = add(make_model("binary", max_age=max_age), slice(400), held)
    with pytest.raises(ValueError, match="looks like a mistake"):
        add(model, slice(1), later)


def test_a_mistyped_year_among_the_first_rows_does_not_shut_out_the_others():
    model, times = make_model("binary", max_age="365D"), DAYS.copy()
    times[5] = "2042-01-02"
    with pytest.raises(ValueError, match=r"2042-01-02.* looks like a mistake"):
        add(model, slice(300), times[:300])
    with pytest.warns(UserWarning, match="Is it a mistake"):
        model.fit(X[:300], Y[:300], sample_ids=range(300), timestamps=times[:300])
    with pytest.raises(ValueError, match=r"2042-01-02.* looks like a mistake"):
        add(model, slice(300, 400))
    assert add(model.partial_unfit(sample_ids=[5]), slice(400)).n_samples_ == 400


def test_removing_by_time_can_be_repeated_once_no_row_is_left():
    model = add(make_model("binary"), slice(40))
    for _ in range(2):
        assert not hasattr(model.partial_unfit(before="2025-01-01"), "n_samples_")


def test_a_jump_that_costs_only_weight_is_refused_among_others_and_warned_of_alone():
    model = add(make_model("binary", half_life="14D"), slice(360))
    with pytest.raises(ValueError, match="call of their own"):
        add(model, slice(360, 362), [DAYS[360], "2042-04-05"])
    with pytest.warns(UserWarning, match="2042-04-05.*Is it a mistake"):
        assert add(model, slice(360, 361), "2042-04-05").n_samples_ == 361


def test_a_mistyped_year_that_got_in_harms_nothing_and_can_be_corrected():
    model = add(add(make_model("binary"), slice(300)), slice(300, 301), "2042-03-16")
    model.set_params(max_age="365D")
    with pytest.raises(ValueError, match="300 of the 301 rows held"):
        add(model, slice(301, 302))
    with pytest.raises(ValueError, match="299 of the 300 rows held would be erased"):
        model.partial_unfit(sample_ids=[0])
    with pytest.warns(UserWarning, match="2042-03-16.*next to no weight"):
        add(model.set_params(max_age=None, half_life="14D"), slice(301, 302))
    with pytest.warns(UserWarning, match="too old to count.*2042-03-16"):
        add(model, slice(302, 400))
    held = add(model, slice(300, 301), if_held="replace").sample_ids_
    assert true_gap(model, X[held], Y[held], 2 ** (held // 4 / 14)) <= 1e-4


def test_m_means_minutes_except_where_it_could_be_months():
    minutes = np.datetime64("2024-01-01T00:00") + np.arange(400)
    assert add(make_model("binary", max_age="6m"), slice(400), minutes).n_samples_ == 7
    model = add(make_model("binary"), slice(400)).set_params(max_age="6m")
    for call in (model.partial_unfit, lambda **_: add(clone(model), slice(400))):
        with pytest.raises(ValueError, match="minutes or months"):
            call(sample_ids=[0])
    assert model.n_samples_ == 400


def test_a_correction_that_is_too_old_to_get_in_is_refused():
    model = add(make_model("binary", max_age="365D"), slice(400))
    with pytest.raises(ValueError, match=r"Row 1 would replace a held row.*2014-01-01"):
        add(model, slice(2), ["2024-01-01", "2014-01-01"], if_held="replace")
    assert model.n_samples_ == 400


WORKDAYS = np.busday_offset("2024-01-01", np.arange(400) // 20)
JITTER = np.random.default_rng(0).integers(3600, size=20).repeat(20)


@pytest.mark.parametrize(
    ("times", "span"),
    [
        *((WORKDAYS, span) for span in ("8h", "1D", "3D", "7D")),
        (WORKDAYS.astype(int), 1),
        (86_400 * (np.arange(400) // 20) + JITTER, 86_400),
        *((np.datetime64("2024-01") + np.arange(400) // 20, span) for span in ("30D", "92D")),
        (np.datetime64("2004") + np.arange(400) // 20, "1100D"),
    ],
)
def test_weekends_and_regular_jobs_are_no_jumps(times, span):
    model = make_model("binary", max_age=span, half_life=span)
    for start in range(0, 400, 20):
        add(model, slice(start, start + 20), times[start : start + 20])
    assert_array_equal(add(clone(model), slice(400), times).sample_ids_, model.sample_ids_)


def test_a_new_span_takes_effect_at_the_next_call_even_if_that_changes_no_row():
    model = add(make_model("binary"), slice(400)).set_params(half_life="5D")
    weight = 2 ** (np.arange(400) // 4 / 5)
    assert model.optimality_gap() >= 0.999 * true_gap(model, X, Y, weight) > 1e-3
    assert true_gap(add(model, slice(1), if_held="skip"), X, Y, weight) <= 1e-4
    model.set_params(half_life=None, max_age="49D").partial_unfit(before="2000-01-01")
    assert true_gap(model, X[200:], Y[200:]) <= 1e-4
    assert model.history_[-1]["n_expired"] == 200


def test_retraining_under_decay_gives_the_weights_of_a_fresh_fit():
    model = make_model("binary", half_life="9D", forget="retrain")
    add(add(model, slice(200)), slice(200, 400)).partial_unfit(sample_ids=range(390, 400))
    assert_array_equal(flat_weights(model), flat_weights(add(clone(model), slice(390))))


def test_a_network_trains_on_the_window_under_the_decayed_weights():
    y = np.where(np.arange(400) < 300, 1 - Y, Y)
    spans = {"max_age": "79D", "half_life": "6D", "alpha": 0.05}
    network = make_model("binary", module=Linear, lr=0.05, n_steps=150, max_epochs=3, **spans)
    for rows in (slice(200), slice(200, 400)):
        network.partial_fit(X[rows], y[rows], timestamps=DAYS[rows])
    assert_array_equal(network.held_rows().y, y[80:])
    linear = make_model("binary", **spans).fit(X, y, timestamps=DAYS)
    assert (network.predict(X) == linear.predict(X)).mean() > 0.75  # with no decay, they disagree


@pytest.mark.parametrize("scale", [1e-320, 1e-200, 1e55])
@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_weights_of_any_size_count_by_their_ratios(kind, scale):
    (X, y), ids = make_data(kind), np.arange(300)
    weight = scale * (1 + ids % 5)
    model = make_model(kind).fit(X[:200], y[:200], weight[:200], sample_ids=ids[:200])
    assert true_gap(model, X[:200], y[:200], weight[:200] / scale) <= 1e-4
    model.partial_fit(X[200:], y[200:], sample_ids=ids[200:])
    heavier = ids >= 200 if scale < 1 else ids < 200
    assert true_gap(model, X[heavier], y[heavier], None if scale < 1 else 1 + ids[:200] % 5) <= 1e-4
    model.partial_unfit(sample_ids=ids[200:])
    assert true_gap(model, X[:200], y[:200], weight[:200] / scale) <= 1e-4
    assert_allclose(model.held_rows().sample_weight, weight[:200], rtol=0)


@pytest.mark.parametrize(
    "params", [{"alpha": 1.0}, {"fit_intercept": False}, {"class_weight": {0: 9}}]
)
def test_the_gap_is_that_of_the_parameters_as_they_are_now(params):
    model = make_model("binary").fit(X + 1, Y).set_params(**params)
    weight = np.where(Y == 0, 9, 1) if "class_weight" in params else None
    least = np.inf if "fit_intercept" in params else 0.999 * true_gap(model, X + 1, Y, weight)
    assert model.optimality_gap() >= least > 0.01
