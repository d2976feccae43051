"""Pipelines on streams of real tables and text."""
