"""Any torch module, through skorch. Weights and gradients are flat tensors on its device."""
