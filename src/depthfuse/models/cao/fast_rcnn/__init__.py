"""RGB-D Fast R-CNN and Faster R-CNN: RoI pooling on the feature maps of both streams."""
