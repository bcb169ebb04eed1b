"""User code that `mypy` checks with the flags of `--strict`. It is never run. It starts with the README's example."""

# mypy: disallow-any-generics, disallow-untyped-calls, warn-return-any, strict-equality, extra-checks

from pathlib import Path
from typing import assert_type

import numpy as np
from PIL import Image

import depthfuse

model = depthfuse.load("indoor")
prediction = model.predict("photo.jpg", "depth.png")  # or arrays
for item in prediction.objects:
    print(item.label, item.box, item.distance_m)
prediction.save("results")  # the overlay, mask, depth and objects

# The fields of a task need no test for None.
print(prediction.mask.shape, prediction.mask_classes[0], prediction.depth.max(), model.box_classes[0])

assert_type(model.predict(Image.new("RGB", (4, 3)), np.ones((3, 4)), camera=60), depthfuse.Prediction)
assert_type(model.predict_batch([Path("photo.jpg")], [None], conf="auto"), list[depthfuse.Prediction])
assert_type(prediction.point_cloud(), depthfuse.PointCloud)
depthfuse.predict_files("images", model=model)
depthfuse.export(model)
depthfuse.train("data", init=model, estimator=model)

# mypy reports an unused `type: ignore`, so each of these must be an error.
depthfuse.lod("indoor")  # type: ignore[attr-defined]
depthfuse.load("indoor", threads="2")  # type: ignore[arg-type]
model.predict("photo.jpg", confidence=0.3)  # type: ignore[call-arg]
print(prediction.objects[0].distance)  # type: ignore[union-attr]
