"""The deep convolutional neural field (DCNF), which estimates depth on superpixels."""
