"""Readers for published datasets in their official layouts."""
