"""How well removed rows are forgotten."""
