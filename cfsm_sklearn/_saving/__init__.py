"""``save`` and ``load``: an estimator in a folder, as a pickle with its rows beside it in Arrow."""
