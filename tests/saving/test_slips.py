"""Jobs that slip, against a naive list of rows and naive folders.

Each call does what the naive version does, or is refused with nothing changed. Where a call could
be read in two ways, the naive version works out both, and demands a refusal if they differ.
"""

import copy
import uuid
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import fsspec
import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FILES, WINDOW, START = fsspec.filesystem("memory"), 5, datetime(2025, 1, 1, tzinfo=UTC)


class Row(NamedTuple):
    x: int
    y: int
    order: int
    shop: int
    day: int

    @property
    def ids(self):
        return self.order, self.shop


class Save(NamedTuple):
    rows: list
    #: Its own name, and those of the saves that it descends from.
    name: str
    ancestors: frozenset
    is_damaged: bool = False


SMALL = st.integers(0, 1)
ROW = st.builds(Row, SMALL, SMALL, st.integers(0, 4), SMALL, st.integers(0, 7))
ROWS = st.lists(ROW, min_size=1, max_size=4)
IDS = st.lists(st.integers(0, 2), min_size=1, max_size=3)
PLACE = st.sampled_from(["shared", "copy"])
holds_rows = precondition(lambda self: self.rows)


def arguments(rows, zone=UTC):
    x, y, orders, shops, days = zip(*rows, strict=True)
    return {
        "X": np.array(x)[:, None],
        "y": y,
        "classes": [0, 1],
        "sample_ids": {"order": orders, "shop": shops},
        "timestamps": [START.replace(tzinfo=zone) + timedelta(day) for day in days],
    }


def rows_of(model):
    if not hasattr(model, "n_samples_"):
        return []
    held = model.held_rows()
    columns = held.X[:, 0], held.y, *held.sample_ids.values(), (held.timestamps - START).days
    return list(map(Row, *(column.tolist() for column in columns)))


def within_window(rows):
    return [row for row in rows if max(one.day for one in rows) - row.day <= WINDOW]


class Jobs(RuleBasedStateMachine):
    def make(self):
        return CSVRGClassifier(max_age=f"{WINDOW}D", random_state=0)

    @initialize(rows=st.lists(ROW, min_size=4, max_size=9))
    def start(self, rows):
        self.root, self.saves, self.other = f"memory://{uuid.uuid4().hex}", {}, None
        self.model, self.rows = self.make().fit(**arguments(rows)), within_window(rows)
        self.ancestors = frozenset()
        self.save_to("shared", False)

    def teardown(self):
        if hasattr(self, "root"):
            FILES.rm(self.root, recursive=True)

    def files(self, place):
        path = f"{self.root}/{place}"
        return FILES.cat(path, recursive=True, on_error="omit") if FILES.exists(path) else {}

    @contextmanager
    def refused(self, error=ValueError):
        def look():
            weights = getattr(getattr(self.model, "_final_estimator", self.model), "coef_", 0)
            return np.asarray(weights).tolist(), self.files("shared"), self.files("copy")

        before = look()
        with pytest.raises(error):
            yield
        assert look() == before

    def call(self, readings, method, **options):
        """``readings`` has the rows that would be left, for each way to read the call."""
        if any(sorted(one) != sorted(readings[0]) for one in readings):
            with self.refused():
                getattr(self.model, method)(**options)
        else:
            getattr(self.model, method)(**options)
            self.rows = readings[0]

    @rule(rows=ROWS)
    def add(self, rows):
        self.call([within_window(self.rows + rows)], "partial_fit", **arguments(rows))

    @holds_rows
    @rule(rows=ROWS, if_held=st.sampled_from(["skip", "replace"]))
    def add_again(self, rows, if_held):
        day = max(row.day for row in self.rows)  # so that the window plays no part
        rows, readings = [row._replace(day=day) for row in rows], []
        for key in (lambda row: row.order, lambda row: row.ids):
            held = [r for r in self.rows if if_held == "skip" or key(r) not in map(key, rows)]
            new = [r for r in rows if if_held == "replace" or key(r) not in map(key, self.rows)]
            readings.append(held + new)
        if if_held == "replace":  # or each row replaces just one, and the others stay
            spare = Counter(row.order for row in self.rows) - Counter(row.order for row in rows)
            readings.append(readings[0] + [row for row in rows if spare[row.order]])
        self.call(readings, "partial_fit", **arguments(rows), if_held=if_held)

    @holds_rows
    @rule(rows=ROWS, slip=st.sampled_from(["year", "one year", "zone", "no ids", "label"]))
    def add_with_a_slip(self, rows, slip):
        if "year" in slip:
            n_wrong = 1 if slip == "one year" else len(rows)
            rows[:n_wrong] = [row._replace(day=row.day + 365) for row in rows[:n_wrong]]
        if slip == "label":
            rows[-1] = rows[-1]._replace(y=-1, day=7)
        options = arguments(rows, None if slip == "zone" else UTC)
        with self.refused():
            self.model.partial_fit(**options | ({"sample_ids": None} if slip == "no ids" else {}))

    @holds_rows
    @rule(orders=IDS, shops=IDS, as_set=st.booleans())
    def remove_by_ids(self, orders, shops, as_set):
        options = {"sample_ids": {"order": set(orders) if as_set else orders, "shop": shops}}
        asked = [(order, shop) for order in orders for shop in shops]
        if not as_set and min(len(orders), len(shops)) > 1:
            if len(orders) != len(shops):
                with self.refused():
                    self.model.partial_unfit(**options, missing="ignore")
                return
            asked = list(zip(orders, shops, strict=True))
        left = [row for row in self.rows if row.ids not in asked]
        self.call([left], "partial_unfit", **options, missing="ignore")

    @holds_rows
    @rule(data=st.data(), with_order=st.booleans())
    def remove_by_value(self, data, with_order):
        row, n_fields = data.draw(st.sampled_from(self.rows)), 2 + with_order
        equal = [i for i, one in enumerate(self.rows) if one[:n_fields] == row[:n_fields]]
        newest = {self.rows[i].ids: i for i in equal}.values()
        readings = [self.rows[:i] + self.rows[i + 1 :] for i in newest]
        ids = {"order": [row.order]} if with_order else None
        self.call(readings, "partial_unfit", X=[[row.x]], y=[row.y], sample_ids=ids)

    @rule(place=PLACE, overwrite=st.sampled_from([False, False, True]))
    def save_to(self, place, overwrite):
        path, there = f"{self.root}/{place}", self.saves.get(place)
        if there and there.name not in self.ancestors and not overwrite:
            with self.refused(RuntimeError):
                save(self.model, path)
            return
        save(self.model, path, overwrite=overwrite)
        self.ancestors |= {name := uuid.uuid4().hex}
        self.saves[place] = Save(self.rows, name, self.ancestors)
        assert rows_of(load(path)) == self.rows

    @rule(place=PLACE)
    def load_from(self, place):
        path, there = f"{self.root}/{place}", self.saves.get(place)
        if there is None or there.is_damaged:
            with self.refused(ValueError if there else FileNotFoundError):
                load(path)
        else:
            self.model, self.rows, self.ancestors = load(path), there.rows, there.ancestors

    @rule()
    def download(self):
        for path in self.files("copy"):
            FILES.rm_file(path)
        for path, content in self.files("shared").items():
            FILES.pipe_file(path.replace("/shared/", "/copy/"), content)
        self.saves["copy"] = self.saves["shared"]

    @precondition(lambda self: not self.saves["shared"].is_damaged)
    @rule(kind=st.sampled_from([".json", ".pickle", ".arrow"]), is_lost=st.booleans())
    def damage(self, kind, is_lost):
        for path, content in self.files("shared").items():
            if path.endswith(kind):
                FILES.rm_file(path) if is_lost else FILES.pipe_file(path, content[::-1])
                self.saves["shared"] = self.saves["shared"]._replace(is_damaged=True)
                break

    @rule()
    def turn_to_the_other_job(self):
        now = self.model, self.rows, self.ancestors
        self.model, self.rows, self.ancestors = self.other or copy.deepcopy(now)
        self.other = now

    @holds_rows
    @rule(is_shipped=st.booleans())
    def save_another_model(self, is_shipped):
        other = self.model.without_data() if is_shipped else clone(self.model)
        if is_shipped and not self.saves["shared"].rows:
            return
        with self.refused(RuntimeError):
            save(other, f"{self.root}/shared")

    @invariant()
    def agrees_with_the_list(self):
        assert rows_of(self.model) == self.rows


class PipelineJobs(Jobs):
    def make(self):
        return make_incremental_pipeline(StandardScaler(), super().make())


TestJobs, TestPipelineJobs = Jobs.TestCase, PipelineJobs.TestCase
TestJobs.settings = settings(max_examples=40, stateful_step_count=30, phases=[Phase.generate])
TestPipelineJobs.settings = settings(TestJobs.settings, max_examples=15)
