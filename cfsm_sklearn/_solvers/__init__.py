"""Stages, the anchor, inner steps and schedules. Knows nothing of labels or torch modules."""
