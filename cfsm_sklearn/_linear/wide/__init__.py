"""Newton's method with conjugate gradients, for models whose Hessian is too large to keep."""
