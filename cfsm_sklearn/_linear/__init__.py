"""The linear model in closed form.

Weights have shape ``(n_outputs, n_features + fit_intercept)``, with the intercept last. Scores,
residuals and the like have shape ``(n_outputs, n_rows)``, where NumPy reduces over outputs fastest.
"""
