"""The systems of Cao et al., "Exploiting Depth from Single Monocular Images for Object Detection and Semantic
Segmentation". Section, table and equation numbers in this package refer to that paper.
"""
