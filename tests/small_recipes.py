"""Settings that reduce Cao et al.'s systems to the size of the test scenes."""

DETECTOR_SETTINGS = {"proposals": 30, "training_proposals": 100, "anchor_size": 24, "regions": 16, "tune_from": 1}
SYSTEM_SETTINGS = {
    "dcnf": {"superpixels": 80, "dilations": "1,2", "views": 2, "dropout": 0},
    "rcnn": {"layer": "pool5", "proposals": 30, "crop": 64, "regions": 8},
    "fast-rcnn": DETECTOR_SETTINGS,
    "faster-rcnn": DETECTOR_SETTINGS,
    "concat": {"kernel": 1, "upsampling": "bilinear"},
    "multitask": {"kernel": 1, "upsampling": "bilinear"},
}


def get_cao_settings(recipe_name):
    """Return the settings with which a recipe trains in seconds. The name may omit the prefix "cao-"."""
    system = recipe_name.removeprefix("cao-").removesuffix("-unary")
    return {"optimiser": "muon", "width": 64, "dropout": 0} | SYSTEM_SETTINGS[system]
