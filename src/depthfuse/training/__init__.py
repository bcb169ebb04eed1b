"""Training code that all model families share. It imports none of them."""
