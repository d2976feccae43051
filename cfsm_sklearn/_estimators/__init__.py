"""scikit-learn's side: parameters, validation, labels, all-or-nothing calls and pickling."""
