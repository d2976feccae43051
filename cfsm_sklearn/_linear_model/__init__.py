"""The linear model as an estimator sees it: parameters and classes, around the solvers."""
