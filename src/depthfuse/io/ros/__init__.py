"""Decodes ROS messages by duck typing, so that those of rosbags and of rclpy work without importing either."""
