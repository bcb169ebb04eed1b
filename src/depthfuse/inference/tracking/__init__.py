"""Follows objects across frames: ids, smoothed positions and velocities."""
