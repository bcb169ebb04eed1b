"""Implements `extract`: selects the frames of a source, and writes them as a dataset."""
