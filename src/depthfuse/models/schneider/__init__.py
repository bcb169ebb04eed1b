"""Schneider et al.: mid-level fusion of a color stream and a depth stream."""
