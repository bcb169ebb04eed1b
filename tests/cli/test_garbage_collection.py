"""The import of `predict` is exempt from garbage collection, and later objects are not."""

import subprocess
import sys

PROGRAM = """
import gc
from depthfuse.cli.process import import_without_collection
import_without_collection("colorsys")
print(gc.get_freeze_count() > 0, gc.isenabled())
"""


def test_collection_is_enabled_again_after_the_imported_objects_are_frozen():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == ["True", "True"]
