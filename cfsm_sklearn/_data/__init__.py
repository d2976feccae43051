"""What users pass: features, labels, weights and ids, checked and coded."""
