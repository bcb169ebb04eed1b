"""Reads recordings: ROS 1 bags, ROS 2 bags in SQLite or MCAP, and those of the RealSense SDK."""
