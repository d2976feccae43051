"""Linear heads on frozen features: many classes, and many labels."""
