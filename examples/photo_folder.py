"""Learn a folder of photos ten classes at a time, and then remove one owner's photos.

Needs the ``image`` extra. The folder is laid out as ``class/owner/photo.jpg``, and every fifth
photo is set aside for testing. Run it as ``python examples/photo_folder.py FOLDER [MODEL]``.
"""

import sys
import time
from pathlib import Path

import pandas as pd
from PIL import Image

from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
from cfsm_sklearn.modules import FrozenEncoder

if len(sys.argv) < 2:
    sys.exit(__doc__)
folder, name = Path(sys.argv[1]), [*sys.argv, "facebook/dinov2-small"][2]
paths = sorted(p for p in folder.glob("*/*/*") if p.suffix.lower() in Image.registered_extensions())
if len(paths) < 2:
    sys.exit(f"{folder} needs photos, as class/owner/photo.jpg.")
photos = pd.DataFrame([(str(p), *p.parts[-3:-1]) for p in paths], columns=["path", "kind", "owner"])
test, train = photos[photos.index % 5 == 0], photos[photos.index % 5 > 0]

model = make_incremental_pipeline(
    FrozenEncoder(name, normalize=True), CSVRGClassifier(loss="squared_error", C=1)
)
for _, rows in train.groupby(pd.factorize(train["kind"])[0] // 10):
    start = time.perf_counter()
    model.partial_fit(rows["path"], rows["kind"], sample_ids=rows["owner"])
    print(f"{len(model.classes_)} classes, after {time.perf_counter() - start:.1f} s")
print(f"Accuracy: {model.score(test['path'], test['kind']):.1%}")

if train["owner"].nunique() > 1:
    owner, start = train["owner"].iloc[0], time.perf_counter()
    model.partial_unfit(sample_ids=[owner])
    print(f"Removed {owner!r} in {time.perf_counter() - start:.3f} s")
    print(f"Accuracy without them: {model.score(test['path'], test['kind']):.1%}")
