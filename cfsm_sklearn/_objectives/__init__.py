"""The loss, gradient and curvature of some rows. Knows nothing of stages."""
