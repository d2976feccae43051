"""``AdditiveFeatures`` against boosted trees."""
