"""Scores detections with pycocotools, the reference for box AP and mask AP."""

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def run_coco_evaluation(frames, build_records, iou_type, class_count, **image_fields):
    """Return the finished `COCOeval` of (detections, targets) pairs.

    `build_records(image_id, objects)` returns the COCO fields that annotations and results have in common.
    """
    annotations = []
    results = []
    for image_id, (detections, targets) in enumerate(frames):
        for record, is_crowd in zip(build_records(image_id, targets), targets.is_crowd, strict=True):
            annotations.append({**record, "id": len(annotations) + 1, "iscrowd": int(is_crowd)})
        for record, score in zip(build_records(image_id, detections), detections.scores, strict=True):
            results.append({**record, "score": score})
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": index, **image_fields} for index in range(len(frames))],
        "categories": [{"id": index} for index in range(class_count)],
        "annotations": annotations,
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), iou_type)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator
