"""``IncrementalPipeline``: it holds raw rows, and keeps its transformers fitted to them."""
