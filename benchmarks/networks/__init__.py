"""Networks: speed, and accuracy on streams."""
