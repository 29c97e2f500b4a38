"""Findings as a COCO data set."""

import json
from collections.abc import Iterable
from typing import Any, TextIO

from visum.api.grounding import Finding

_UNLABELLED = "object"
_VISIBLE = 2  # a keypoint's third value


def write_coco(
    file: TextIO, pictures: Iterable[tuple[str, tuple[int, int], Iterable[Finding]]], labels: Iterable[str] = ()
) -> None:
    """`pictures` gives each one's name, size and findings. Annotations are written as they come, and so go first.

    `labels` are the first categories, found or not, so that data sets made with the same labels share their ids.
    """
    images: list[dict[str, Any]] = []
    categories: dict[str, dict[str, Any]] = {}
    for label in labels:
        categories.setdefault(label, {"id": len(categories) + 1, "name": label})
    count = 0
    file.write('{"info": {}, "licenses": [], "annotations": [')
    for name, (width, height), findings in pictures:
        images.append({"id": len(images) + 1, "file_name": name, "width": width, "height": height})
        for finding in findings:
            label = finding.label or _UNLABELLED
            category = categories.setdefault(label, {"id": len(categories) + 1, "name": label})
            if finding.point:
                category |= {"keypoints": ["point"], "skeleton": []}
            count += 1
            annotation = {"id": count, "image_id": len(images), "category_id": category["id"], "iscrowd": 0}
            file.write(("\n" if count == 1 else ",\n") + json.dumps(annotation | _geometry(finding)))
    file.write('\n], "images": ')
    json.dump(images, file)
    file.write(',\n"categories": ')
    json.dump(list(categories.values()), file)
    file.write("}\n")


def _geometry(finding: Finding) -> dict[str, Any]:
    if finding.point:
        return {"bbox": [*finding.point, 0, 0], "area": 0, "keypoints": [*finding.point, _VISIBLE], "num_keypoints": 1}
    assert finding.box
    left, top, right, bottom = finding.box
    width, height = round(right - left, 3), round(bottom - top, 3)  # coordinates have three decimals
    return {"bbox": [left, top, width, height], "area": round(width * height, 3)}
