"""The first paper: Algorithms 1 and 2, its SGD baseline and its schedules, for any model."""
