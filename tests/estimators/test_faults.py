"""Stop a call at each of its lines, and look at what is left."""

import itertools
import linecache
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler
from torch import nn

import cfsm_sklearn
from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
from tests.helpers import make_data, untimed_history

PACKAGE = str(Path(cfsm_sklearn.__file__).parent)
X, Y = make_data("binary", 60, 2)


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


MODELS = {
    "linear": lambda: CSVRGClassifier(max_samples=42, random_state=0),
    "dated": lambda: CSVRGClassifier(max_age=200, half_life=1, alpha=0.1, random_state=0),
    "network": lambda: CSVRGClassifier(
        network, solver="csvrg-pl", n_steps=1, max_epochs=1, optimizer__momentum=0.5, random_state=0
    ),
    "pipeline": lambda: make_incremental_pipeline(
        StandardScaler(), CSVRGClassifier(random_state=0), refit_fraction=0.3
    ),
}
CALLS = {
    "add": lambda model: add(model, slice(40, 44)),
    "replace many, with a new class": lambda model: add(
        model, slice(35, 60), np.arange(25) % 3, if_held="replace"
    ),
    "remove": lambda model: model.partial_unfit(X[38:40], Y[38:40]),
}


def add(model, rows, y=None, **options):
    ids = np.arange(60)[rows]
    if getattr(model, "half_life", None):  # the later rows expire some, and rescale the weights
        options["timestamps"] = 5 * ids
    return model.partial_fit(X[rows], Y[rows] if y is None else y, sample_ids=ids, **options)


def run_with_hook(call, model, hook):
    """Call ``hook`` with the place of each line of the package, before it runs."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        place = frame.f_code.co_filename, frame.f_lineno
        # A tracer can raise between a block and its ``__exit__``, where no real fault comes.
        if event == "line" and not linecache.getline(*place).lstrip().startswith("with "):
            hook(place)
        return trace

    sys.settrace(trace)
    try:
        call(model)
    finally:
        sys.settrace(None)


def seen(model):
    held = [np.asarray(column).tolist() for column in model.held_rows().values()]
    return held, untimed_history(model), model.predict_proba(X).tolist()


def then_goes_on(model):
    return seen(add(model, slice(36, 38)).partial_unfit(X[28:30], Y[28:30]))


@pytest.fixture(params=MODELS)
def make(request):
    saved = pickle.dumps(add(MODELS[request.param](), slice(37)))

    def loaded():
        # These two calls give it buffers with room to write in, and an index.
        model = add(pickle.loads(saved), slice(37, 40), if_held="skip")
        return model.partial_unfit(X[30:31], Y[30:31])

    return loaded


@pytest.mark.filterwarnings("ignore:.*(after the call had taken effect|too old to count)")
@pytest.mark.parametrize("name", CALLS)
def test_a_fault_at_any_line_undoes_the_call_or_lets_it_return_and_the_next_call_works(
    make, name, caplog
):
    caplog.set_level("INFO", "cfsm_sklearn")
    call, places = CALLS[name], []
    outcomes = [(seen(model), then_goes_on(model)) for model in (make(), call(make()))]
    run_with_hook(call, make(), places.append)  # second, now that any cache has been filled
    # Every line that can write to shared state is in the first two; the rest is sampled.
    first = {place: number for number, place in reversed(list(enumerate(places)))}
    shared = [
        n
        for (file, _), n in first.items()
        if any(part in file for part in ("_rows", "_pipeline", "holder.py", "commits.py"))
    ]
    stops = sorted({*shared, *sorted(first.values())[::12], *range(len(places) - 12, len(places))})
    found = set()
    for stop, fault in zip(stops, itertools.cycle([KeyboardInterrupt, MemoryError])):
        model, counter = make(), itertools.count()

        def hook(_, counter=counter, stop=stop, fault=fault):
            if next(counter) == stop:
                raise fault

        try:
            run_with_hook(call, model, hook)
        except fault:
            # All that is left after the commit is to return.
            is_late = all(linecache.getline(*one).split()[0] == "return" for one in places[stop:])
            expected = outcomes[is_late]
        else:
            expected = outcomes[1]
        outcome = (seen(model), then_goes_on(model))
        assert outcome == expected, places[stop]
        found.add(outcomes.index(outcome))
    assert found == {0, 1}


@pytest.mark.parametrize("name", CALLS)
def test_another_thread_predicts_with_the_old_model_or_the_new(make, name):
    model, predictions, visited = make(), [], set()
    with ThreadPoolExecutor(1) as other:

        def hook(place):
            if place not in visited:
                visited.add(place)
                predictions.append(other.submit(model.predict_proba, X).result().tolist())

        run_with_hook(CALLS[name], model, hook)
    changes = [prediction for prediction, _ in itertools.groupby(predictions)]
    assert changes == [one.predict_proba(X).tolist() for one in (make(), CALLS[name](make()))]
