"""RGB-D R-CNN: CNN features of warped region proposals, classified by one SVM per class."""
