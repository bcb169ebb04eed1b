"""Reads datasets of any supported layout as `Frame` objects, and validates them."""
