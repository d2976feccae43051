"""Whole jobs: the daily routine, long streams and a cluster."""
