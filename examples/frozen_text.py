"""Classify text with a frozen encoder, add a topic later, and take a bad label back.

Needs the ``text`` extra. Pass a Hugging Face model's name or folder to use another encoder.
"""

import sys

from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
from cfsm_sklearn.modules import FrozenEncoder

model = make_incremental_pipeline(FrozenEncoder(*sys.argv[1:2], normalize=True), CSVRGClassifier())
model.partial_fit(
    ["I was charged twice", "Please refund my order", "The app crashes", "I get an error at login"],
    ["billing", "billing", "bug", "bug"],
)
model.partial_fit(["Where is my parcel?", "The courier never came"], ["delivery", "delivery"])
model.partial_fit(["My invoice is wrong"], ["bug"])
model.partial_unfit(["My invoice is wrong"], ["bug"])

for text in ["The bill is too high", "My package is late"]:
    print(f"{text}: {model.predict([text])[0]}")
