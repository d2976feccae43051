#!/usr/bin/env bash
# Installs the last commit as a user would, outside the checkout. Arguments go to pip.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
cd "$work"

git clone -q "$repo" clone
awk '/^```python/ {on = 1; next} on && /^```/ {exit} on' clone/README.md > example.py
cat > extras.py <<'END'
from importlib import import_module

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import BertClassifier
from cfsm_sklearn.plotting import plot_history

for extra, use in {
    "dask": lambda: import_module("cfsm_sklearn.distributed"),
    "plot": lambda: plot_history(CSVRGClassifier().fit([[0], [1]], [0, 1])),
    "text": lambda: CSVRGClassifier(BertClassifier).fit(["a", "b"], [0, 1]),
}.items():
    try:
        use()
    except ImportError as error:
        assert f"{extra!r} extra" in str(error), error
    else:
        raise AssertionError(f"{extra} worked without its extra")
END
cat > job.py <<'END'
import os
import pickle

from sklearn.feature_extraction.text import CountVectorizer

import cfsm_sklearn
from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save

for folder in (*cfsm_sklearn.__path__, os.environ["HOME"]):
    assert not os.access(folder, os.W_OK, effective_ids=True), f"{folder} is not read-only"
texts, labels = ["free prize", "win a prize", "lunch today", "see you at lunch"], [1, 1, 0, 0]
model = make_incremental_pipeline(CountVectorizer(), CSVRGClassifier())
save(model.fit(texts, labels, sample_ids=range(4)), "model")
model = load("model").partial_fit(["free lunch"], [1], sample_ids=[4]).partial_unfit(sample_ids=[0])
save(model, "model")
with open("shipped.pkl", "wb") as file:
    pickle.dump((model.to_sklearn(), texts, model.predict_proba(texts)), file)
END
cat > serve.py <<'END'
import pickle

with open("shipped.pkl", "rb") as file:
    plain, texts, expected = pickle.load(file)
assert abs(plain.predict_proba(texts) - expected).max() < 1e-12
END

# Runs Python as a service would: it can write neither to its installation nor to its home.
read_only() {
    local limits=()
    if [ "$(id -u)" = 0 ]; then # root ignores permissions, unless it gives up that right
        limits=(setpriv --inh-caps=-dac_override --bounding-set=-dac_override)
    fi
    chmod -R a-w env home
    env -u XDG_CACHE_HOME -u NUMBA_CACHE_DIR HOME="$work/home" "${limits[@]}" env/bin/python "$@"
    chmod -R u+w env home
}

mkdir home
"${PYTHON:-python3}" -m venv env
env/bin/pip wheel -q --no-deps -w dist ./clone
for source in dist/*.whl "git+file://$repo"; do
    env/bin/pip install -q --no-compile --only-binary :all: "$source" "$@" # so, no compiler
    rm -rf model
    read_only job.py
    env/bin/python example.py
    env/bin/python extras.py
    env/bin/pip uninstall -q -y cfsm-sklearn
    echo "$source: it works read-only, the example runs, and each missing extra is named"
done
env/bin/pip uninstall -q -y torch skorch numba pyarrow
env/bin/python serve.py
echo "The exported model predicts the same without this package or torch"
