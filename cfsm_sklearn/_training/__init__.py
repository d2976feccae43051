"""The one path of a training call, and the state that it replaces."""
