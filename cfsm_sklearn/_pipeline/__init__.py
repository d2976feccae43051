"""Transformers in front of an estimator whose rows can change."""
