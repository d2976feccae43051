#!/usr/bin/env bash
# Installs the last commit as a user would, outside the checkout. Arguments go to pip.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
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

for source in wheel git; do
    "${PYTHON:-python3}" -m venv env
    target="git+file://$repo"
    if [ $source = wheel ]; then
        env/bin/pip wheel -q --no-deps -w dist ./clone
        target=$(echo dist/*.whl)
    fi
    env/bin/pip install -q --no-compile "$target" "$@"
    env/bin/python example.py
    env/bin/python extras.py
    rm -rf env
    echo "$source: the example runs, and each missing extra is named"
done
