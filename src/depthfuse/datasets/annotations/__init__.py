"""Readers of box and segmentation annotations. Each format has one module, and one entry in `formats.py`."""
