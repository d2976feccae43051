"""The first paper's experiments on finite sums."""
