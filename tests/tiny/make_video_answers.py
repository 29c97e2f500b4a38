"""Rewrites answers/videos.json from transformers. Needs the `verify` and `video` extras.

cd tests && python -m tiny.make_video_answers [CLIPS]

CLIPS is the number of random clips whose frames, sizes and prompts are stored.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from transformers.models.qwen2_vl.video_processing_qwen2_vl import smart_resize as qwen2_size
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as qwen3_size
from transformers.video_utils import VideoMetadata, load_video

import tiny
from tiny import clips, references, videos
from tiny.make_answers import with_runs

LIMIT, MARGIN = 4, 0.05
PUBLISHED_AREAS = {"qwen2.5-vl": (3136, 12845056), "qwen3-vl": (4096, 25165824)}


def answer(reference, name, outline, seed, folder):
    content = []
    for index, part in enumerate(outline):
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        elif len(part) == 2:
            content.append({"type": "image", "image": Image.fromarray(tiny.picture(*part, seed))})
        else:
            (path := folder / f"{index}.mp4").write_bytes(clips.lossless(*part, seed))
            content.append({"type": "video", "video": str(path)})
    sampling = {"do_sample_frames": True} | ({"fps": 2} if name.startswith("qwen2") else {})
    inputs = reference.processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=sampling,
    )
    ids, config = inputs["input_ids"][0].tolist(), reference.model.config
    found = references.answer_of(ids, config.image_token_id, *references.greedy(reference.model, LIMIT, **inputs))
    found["image_tokens"] += ids.count(getattr(config, "video_token_id", None))
    return with_runs(found) | {"seed": seed}


def answers(reference, name, folder):
    reference.processor.video_processor.fetch_videos = fetch
    for case, outline in videos.PROMPTS.items():
        if (name, case) != ("smolvlm2", "with-pictures"):  # its processor keeps the pixels of only one kind
            tries = (answer(reference, name, outline, seed, folder) for seed in range(100))
            yield case, next(found for found in tries if found["min_margin"] >= MARGIN)


def fetch(paths, sample_indices_fn):
    """With PyAV, where transformers would want torchcodec."""
    if isinstance(paths, list):
        return list(zip(*(fetch(path, sample_indices_fn) for path in paths), strict=True))
    return load_video(paths, backend="pyav", sample_indices_fn=sample_indices_fn)


def sampled(reference, name, count, rate, size, fps, most):
    """The text has one "#" for each run of rows."""
    processor, sampler = reference.processor, reference.processor.video_processor
    metadata = VideoMetadata(count, float(rate), duration=float(count / rate))
    sampler.max_frames = most
    limit = {"num_frames": most} if name == "smolvlm2" else {}
    indices = [int(index) for index in sampler.sample_frames(metadata, fps=fps, **limit) if index < count]
    metadata.frames_indices, inputs = list(indices), {"video_metadata": [metadata]}
    if name == "smolvlm2":
        return videos.digest(
            indices, [64, 64], processor.replace_video_token(inputs, 0).replace("<image>" * 16, "#"), []
        )
    pairs, (least, largest) = (len(indices) + 1) // 2, PUBLISHED_AREAS[name]
    if name == "qwen3-vl":
        height, width = qwen3_size(len(indices), size[1], size[0], 2, 32, least, largest)
        text = processor.replace_video_token(inputs | {"video_grid_thw": torch.tensor([[pairs, 2, 2]])}, 0)
        return videos.digest(indices, [width, height], text.replace("<|video_pad|>", "#"), [])
    height, width = qwen2_size(size[1], size[0], 28, least, largest)
    step = 2 * torch.tensor([2 / metadata.sampled_fps])[0]
    times = reference.model.model.get_vision_position_ids(0, torch.tensor([pairs, 2, 2]), 1, 2, step)[0].tolist()
    return videos.digest(indices, [width, height], f"<|vision_start|>{'#' * pairs}<|vision_end|>", times[1:])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    entries = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in videos.NAMES:
            reference = references.Transformers(videos.checkpoint(name))
            entries |= {f"{name} {case}": found for case, found in answers(reference, name, Path(scratch))}
            if name in videos.SAMPLERS:
                drawn = videos.random_clips(int(sys.argv[1]) if sys.argv[1:] else 100)
                entries[f"{name} sampling"] = [sampled(reference, name, *clip) for clip in drawn]
    lines = (f"{json.dumps(key)}:{json.dumps(entry, separators=(',', ':'))}" for key, entry in entries.items())
    videos.ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
