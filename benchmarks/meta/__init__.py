"""The second paper's experiments on online meta-learning."""
