"""Small model files for the tests, written by the formats' own libraries or byte by byte."""

import json
import struct

import gguf
import numpy as np
from safetensors.numpy import save_file


def save_gguf(path, architecture, metadata=(), tensors=(), **options):
    """Metadata types are the library's guesses; a tensor is an array, or (bytes, type)."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in dict(tensors).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_text_model(path, width=8, **options):
    tensors = {f"blk.{index}.weight": np.full((2, width), index, np.float32) for index in range(3)}
    return save_gguf(path, "llama", {"llama.embedding_length": width}, tensors, **options)


def save_projector(path, width=8, output="mm.2.weight"):
    stated = {} if output == "mm.2.weight" else {"clip.projector_type": "idefics3", "clip.vision.projection_dim": width}
    return save_gguf(path, "clip", stated, {output: np.ones((width, 4), np.float32)})


def save_checkpoint(folder, sharded=False, **config):
    """Two tensors, `a.weight` of ones and `b.weight` of twos."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "tiny", **config}))
    (folder / "tokenizer.json").write_text('{"version": "1.0"}')
    tensors = {"a.weight": np.full((2, 3), 1, np.float32), "b.weight": np.full(4, 2, np.float16)}
    if not sharded:
        save_file(tensors, folder / "model.safetensors")
        return folder
    shards = {name: f"model-{index + 1:05}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def string(text):
    return struct.pack("<Q", len(text)) + text


def entry(key, kind, payload):
    return string(key) + struct.pack("<I", kind) + payload


def tensor_entry(name=b"w", dimensions=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)


def raw_gguf(entries=(), tensors=(), version=3, data=bytes(256), alignment=32):
    entries = [entry(b"general.architecture", 8, string(b"llama")), *entries]
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(entries)) + b"".join([*entries, *tensors])
    return header + bytes(-len(header) % alignment) + data


def seed_files():
    """Valid files that between them take every branch of the header reader. Each ends with its last tensor."""
    numbers = struct.pack("<IQ3i", 5, 3, 1, -2, 3)
    entries = [
        entry(b"general.alignment", 4, struct.pack("<I", 32)),
        entry(b"split.count", 2, struct.pack("<H", 1)),
        entry(b"tokens", 9, struct.pack("<IQ", 8, 2) + string(b"a") + string("é".encode())),
        entry(b"nested", 9, struct.pack("<IQ", 9, 2) + numbers * 2),
        entry(b"eps", 6, struct.pack("<f", 1e-5)),
    ]
    tensors = [tensor_entry(b"a", (4, 2)), tensor_entry(b"b", (32, 2), kind=8, offset=32)]
    return [
        raw_gguf(entries, tensors, data=bytes(32 + 68)),
        raw_gguf([], [tensor_entry(b"k", (256, 1, 1, 1), kind=12)], version=2, data=bytes(144)),
    ]


def with_vocabulary(source, path, table_bytes):
    """A sparse copy of an F32 text model, with zeros for weights, whose embedding and head each have this size."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    shapes = {tensor.name: tensor.data.shape for tensor in reader.tensors}
    width = shapes["token_embd.weight"][1]
    shapes |= dict.fromkeys(("token_embd.weight", "output.weight"), (table_bytes // 4 // width, width))
    sizes = {name: 4 * int(np.prod(shape)) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + sum(size + 32 for size in sizes.values()) + 32)
    return path
