"""The pixels of each object, and its distance, size and oriented box in meters."""
