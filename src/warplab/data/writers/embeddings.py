"""Write embeddings as a .parquet file, or as a .npy file with a .paths.json sidecar."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from warplab.core.errors import WarplabError
from warplab.core.output_file import OutputFile, format_signature
from warplab.data.writers import Batches

ROW_GROUP_BYTES = 8 * 2**20


def get_embedding_outputs(out: Path, force: bool) -> list[OutputFile]:
    if out.suffix.lower() == ".parquet":
        return [OutputFile(out, "embed", force)]
    if out.suffix.lower() == ".npy":
        return [OutputFile(path, "embed", force) for path in (out, out.with_suffix(".paths.json"))]
    raise WarplabError(f"{out} has no supported extension; use .parquet or .npy.")


def write_embeddings(batches: Batches, embedding_dim: int, outputs: list[OutputFile]) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context(output.open()) for output in outputs]
        if len(files) == 1:
            _write_parquet(batches, embedding_dim, *files)
        else:
            _write_npy(batches, embedding_dim, *files)


def _write_parquet(batches: Batches, embedding_dim: int, file: IO[bytes]) -> None:
    schema = pa.schema({"path": pa.string(), "embedding": pa.list_(pa.float32(), embedding_dim)})
    # Reuse one buffer: retaining batches between freed activations would fragment the heap.
    buffer = np.empty((ROW_GROUP_BYTES // (4 * embedding_dim), embedding_dim), np.float32)
    buffered_paths = list[str]()

    def flush_row_group() -> None:
        embeddings = pa.FixedSizeListArray.from_arrays(
            buffer[: len(buffered_paths)].ravel(), embedding_dim
        )
        writer.write_table(pa.table([buffered_paths, embeddings], schema))
        buffered_paths.clear()

    # Dictionary encoding and compression are slow and do not shrink floats.
    options = {"use_dictionary": False, "compression": {"path": "zstd"}}
    with pq.ParquetWriter(file, schema, **options) as writer:
        writer.add_key_value_metadata({"warplab": format_signature("embed")})
        for paths, values in batches:
            for path, row in zip(paths, values, strict=True):
                if len(buffered_paths) == len(buffer):
                    flush_row_group()
                buffer[len(buffered_paths)] = row
                buffered_paths.append(path)
        flush_row_group()


def _write_npy(
    batches: Batches, embedding_dim: int, file: IO[bytes], paths_file: IO[bytes]
) -> None:
    def write_header(length: int) -> None:  # NumPy pads the header, so `length` can grow
        file.seek(0)
        header = {
            "descr": np.dtype("f4").str,
            "fortran_order": False,
            "shape": (length, embedding_dim),
        }
        np.lib.format.write_array_header_1_0(file, header)

    write_header(row_count := 0)
    for paths, values in batches:
        file.write(values.tobytes())
        prefix = ",\n" if row_count else "[\n"
        paths_file.write((prefix + ",\n".join(map(json.dumps, paths))).encode())
        row_count += len(paths)
    paths_file.write(b"\n]\n")
    write_header(row_count)
