"""Draws masks, boxes and depth maps: overlays of predictions, and previews for the reports."""
