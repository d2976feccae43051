"""The incremental Newton solver, for models whose Hessian is small enough to keep."""
