"""The linear model: its objective, and two solvers that prove how near its minimum they end.

``docs/method.md`` derives the proof, and ``docs/architecture.md`` maps the files.

Weights have shape ``(n_outputs, n_features + fit_intercept)``, with the intercept last. Scores,
residuals and the like have shape ``(n_outputs, n_rows)``, where NumPy reduces over outputs fastest.
"""
