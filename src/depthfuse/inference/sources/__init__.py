"""Sources of frames: images, directories, videos and webcams."""
