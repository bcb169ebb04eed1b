"""Training and statistical comparison of model variants."""
