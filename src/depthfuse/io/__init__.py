"""Readers and writers for images, depth, masks, calibration files and video. No module here imports PyTorch."""
