"""Creates datasets: selects the frames of a recording, and labels them with models."""
