"""KenLM's binary files: all types are validated and read without copying; probing is also written.

`tables.py` describes the layouts that follow the header.
"""

import mmap
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fltop.files.text import FilePath
from fltop.lm.builder import BUCKETS_PER_ENTRY, BuiltModel
from fltop.lm.ngram import MAX_ORDER, NgramModel, compute_probing_layout
from fltop.lm.tables import TABLE, UNIGRAMS, UNKNOWN_ID, VOCABULARY, read_pointer
from fltop.runtime.jit import kernel, to_int64

Buffer = mmap.mmap | bytearray  # The content of a binary.

MAGIC = b"mmap lm http://kheafield.com/code "
# The format's name, then test values that detect a different byte order or word size.
_SIGNATURE = struct.pack(
    "=56s3f3IQ", MAGIC + b"format version 5\n", 0.0, 1.0, -0.5, 1, 0xFFFFFFFF, 0, 1
)
# Order, buckets per entry, model type, whether the word list follows, and the tables' version.
_PARAMETERS = struct.Struct("=B3xfI?3xI")
_PROBING_VOCABULARY_HEADER = struct.Struct("=4xI")  # Version 0, and the vocabulary size.

# The values of KenLM's `ModelType`.
_PROBING, _REST_PROBING = 0, 1
_TRIE_TYPES, _QUANTIZED_TYPES, _COMPRESSED_TYPES = (2, 3, 4, 5), (3, 5), (4, 5)

_QUANTIZATION_VERSION, _COMPRESSION_VERSION = 2, 0
_MAX_QUANTIZATION_BITS, _MAX_POINTER_BITS = 25, 57


@dataclass
class MappedModel(NgramModel):
    """A memory-mapped model. It is pickled by `path`, so worker processes share its pages."""

    path: Path

    def __reduce__(self) -> tuple[Any, ...]:
        return _remap_binary, (self.path, self.compute_fingerprint())

    def compute_fingerprint(self) -> tuple[int, int]:
        """Return the file's size in cells, and a CRC of everything before the bigrams."""
        bigrams = self.tables[2]
        head = self.cells[: bigrams["start"] // (32 if bigrams["is_trie"] else 1)]
        return len(self.cells), zlib.crc32(head.data)


def is_mappable_binary(path: FilePath) -> bool:
    """Return whether `path` is a KenLM binary that is neither compressed nor a pipe."""
    if not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def map_binary(path: FilePath) -> MappedModel:
    with open(path, "rb") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_WILLNEED"):
        # Look-ups are random, and one page fault for each would be slow on a cold disk.
        buffer.madvise(mmap.MADV_WILLNEED)
    return MappedModel(**vars(_load_binary(buffer)), path=Path(path).resolve())


def _remap_binary(path: Path, fingerprint: tuple[int, int]) -> MappedModel:
    model = map_binary(path)
    if model.compute_fingerprint() != fingerprint:
        raise ValueError(f"{path} has changed since the decoder was pickled")
    return model


def read_binary(blocks: Iterable[bytes]) -> NgramModel:
    """Copy `blocks`, the content of a binary that cannot be mapped, into a model in memory."""
    buffer = bytearray()
    for block in blocks:
        buffer += block
    model = _load_binary(buffer)
    return replace(model, word_list=bytes(model.word_list))  # A memoryview cannot be pickled.


def serialize_binary(model: BuiltModel) -> Iterator[bytes | memoryview]:
    """Yield the content of a probing binary of `model`, whose cells already have that layout."""
    counts = model.counts if model.order > 1 else [*model.counts, 0]  # KenLM needs two orders.
    header = _SIGNATURE + _PARAMETERS.pack(len(counts), BUCKETS_PER_ENTRY, _PROBING, True, 0)
    header += struct.pack(f"={len(counts)}Q", *counts)
    yield header + bytes(-len(header) % 8) + _PROBING_VOCABULARY_HEADER.pack(model.vocab_size)
    yield model.cells.data.cast("B")
    yield bytes(4 * (compute_probing_layout(0, counts, BUCKETS_PER_ENTRY)[1] - len(model.cells)))
    yield model.word_list


def compile_trie_kernels() -> None:
    """Compile the kernels that only a trie needs, on an empty model. fltop cannot write a trie."""
    tables = np.zeros(1, TABLE)
    tables["is_trie"] = True
    model = NgramModel(np.zeros(0, np.uint32), tables, 1, b"")
    _validate_trie(model)
    model.get_word_ids([])


def _load_binary(buffer: Buffer) -> NgramModel:
    try:
        return _validate_model(_parse_binary(buffer))
    except (struct.error, OverflowError):
        cause = "it is cut off, or its header is invalid"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"it is a damaged KenLM binary: {cause}")


def _parse_binary(buffer: Buffer) -> NgramModel:
    """Return a model that views `buffer`, after checking that all tables lie inside it."""
    if buffer[: len(_SIGNATURE)] != _SIGNATURE:
        raise ValueError("it is unfinished, or not of format version 5; run build_binary again")
    order, multiplier, model_type, has_word_list, version = _PARAMETERS.unpack_from(
        buffer, len(_SIGNATURE)
    )
    if not (2 <= order <= MAX_ORDER and 1 <= multiplier < 1e6 and model_type <= max(_TRIE_TYPES)):
        raise ValueError(
            f"its header is corrupt: expected an order in [2, {MAX_ORDER}], a multiplier in "
            f"[1, 1e6) and a type in [0, 5], got {order}, {multiplier:g} and {model_type}"
        )
    counts_offset = len(_SIGNATURE) + _PARAMETERS.size
    counts = struct.unpack_from(f"={order}Q", buffer, counts_offset)
    if max(counts) > 8 * len(buffer):
        raise ValueError(f"its header counts {max(counts):,} n-grams in {len(buffer):,} bytes")

    start = (counts_offset + 8 * order + 7) // 8 * 8
    if is_trie := model_type in _TRIE_TYPES:
        vocab_size = struct.unpack_from("=Q", buffer, start)[0] + 1
        tables, end = _compute_trie_layout(buffer, start, counts, model_type)
    else:
        vocab_size = _PROBING_VOCABULARY_HEADER.unpack_from(buffer, start)[0]
        tables, end_cell = compute_probing_layout(
            start // 4 + 2, counts, multiplier, model_type == _REST_PROBING
        )
        end = 4 * end_cell
    # Only a trie's 1-gram count includes an <unk> that the ARPA file lacked.
    if version != is_trie or not 1 < vocab_size <= counts[0] + (not is_trie):
        raise ValueError(
            f"its header is corrupt: it has table version {version} for type {model_type}, "
            f"and {vocab_size:,} words for {counts[0]:,} 1-grams"
        )
    if len(buffer) < end:
        raise ValueError(f"it is cut off at {len(buffer):,} bytes of at least {end:,}")
    if has_word_list and (
        buffer[end : end + 6] != b"<unk>\0" or buffer[end:].count(0) < vocab_size
    ):
        raise ValueError(f"expected a list of {vocab_size:,} words at byte {end:,}")

    cells = np.frombuffer(buffer, np.uint32, len(buffer) // 4)
    word_list = memoryview(buffer)[end if has_word_list else len(buffer) :]
    return NgramModel(cells, tables, vocab_size, word_list)


def _compute_trie_layout(
    buffer: Buffer, start: int, counts: Sequence[int], model_type: int
) -> tuple[np.ndarray, int]:
    """Return `(tables, end byte)` for `counts` n-grams of each order, from byte `start` on."""
    tables = np.zeros(len(counts) + 1, TABLE)
    tables["is_trie"], tables["size"][UNIGRAMS:] = True, counts
    tables["start"][VOCABULARY] = 8 * (start + 8)
    start += 8 + 8 * counts[0]

    word_bits, packed_tables = counts[0].bit_length(), tables[UNIGRAMS + 1 :]
    packed_tables["word"]["bits"] = word_bits
    if model_type in _QUANTIZED_TYPES:
        start = _set_quantized_fields(buffer, start, packed_tables)
    else:  # A probability is stored without its sign bit.
        packed_tables["probability"] = word_bits, 31, 0
        packed_tables[:-1]["backoff"] = word_bits + 31, 32, 0

    unigrams = tables[UNIGRAMS]
    unigrams["start"], unigrams["stride"] = 8 * start, 128
    unigrams["probability"], unigrams["backoff"] = (0, 32, 0), (32, 32, 0)
    unigrams["pointer"] = 64, _MAX_POINTER_BITS, 0
    start += 16 * (counts[0] + 2)

    next_counts = [*counts[2:], None]
    for table, count, next_count in zip(packed_tables, counts[1:], next_counts, strict=True):
        stride = word_bits + int(table["probability"]["bits"] + table["backoff"]["bits"])
        if next_count is not None:
            table["pointer"] = stride, next_count.bit_length(), 0
            if model_type in _COMPRESSED_TYPES:
                start = _set_compressed_pointer(buffer, start, table, next_count)
            stride += int(table["pointer"]["bits"])
        table["start"], table["stride"] = 8 * start, stride
        start += ((count + 1) * stride + 7) // 8 + 8  # An entry for the last pointer, and padding.
    return tables, start


def _set_quantized_fields(buffer: Buffer, start: int, tables: np.ndarray) -> int:
    """Point the weights of `tables` to their codebooks at byte `start`. Return the end byte."""
    version, probability_bits, backoff_bits = struct.unpack_from("3B", buffer, start)
    max_bits = max(probability_bits, backoff_bits)
    if version != _QUANTIZATION_VERSION or max_bits > _MAX_QUANTIZATION_BITS:
        raise ValueError(
            f"expected quantization version {_QUANTIZATION_VERSION} with at most "
            f"{_MAX_QUANTIZATION_BITS} bits, got version {version} with {max_bits} bits"
        )
    cell, word_bits = start // 4 + 2, int(tables["word"]["bits"][0])
    for table in tables[:-1]:
        table["probability"] = word_bits + backoff_bits, probability_bits, cell
        table["backoff"] = word_bits, backoff_bits, cell + (1 << probability_bits)
        cell += (1 << probability_bits) + (1 << backoff_bits)
    tables[-1]["probability"] = word_bits, probability_bits, cell
    return 4 * (cell + (1 << probability_bits))


def _set_compressed_pointer(buffer: Buffer, start: int, table: np.void, next_count: int) -> int:
    """Point the pointer of `table` to its codebook at byte `start`. Return the end byte.

    `next_count` is the size of the next table. The file does not store how many high bits were
    removed from the pointers, so this repeats KenLM's choice, which minimizes the file size.
    """
    version, max_high_bits = struct.unpack_from("2B", buffer, start)
    if version != _COMPRESSION_VERSION:
        raise ValueError(f"expected compression version {_COMPRESSION_VERSION}, got {version}")
    bits, entry_count = next_count.bit_length(), int(table["size"]) + 1
    high_bits = min(
        range(min(bits, max_high_bits) + 1),
        key=lambda high: 64 * (next_count >> bits - high) - entry_count * high,
    )
    high_value_count = (next_count >> bits - high_bits) + 1
    table["pointer"]["bits"], table["high_value_count"] = bits - high_bits, high_value_count
    table["pointer"]["codebook"] = (start + 7) // 8 * 2 + 2  # Aligned, after an 8-byte header.
    return start + 8 * high_value_count + 15


def _validate_model(model: NgramModel) -> NgramModel:
    if model.tables["is_trie"][VOCABULARY]:
        _validate_trie(model)
    if np.isnan(model.score_unigrams(np.arange(model.vocab_size))).any():
        raise ValueError("a 1-gram's probability is NaN")
    markers = ["<s>", "</s>"]  # `build_binary -s` lets a model lack them.
    if UNKNOWN_ID in model.get_word_ids(markers) and set(markers) <= set(model.list_words() or []):
        raise ValueError("<s> or </s> is in its word list, but not in its vocabulary table")
    return model


def _validate_trie(model: NgramModel) -> None:
    """Raise ValueError unless the look-ups in `model`, which have no bounds checks, are safe."""
    keys = model.get_sorted_keys()
    if (keys[1:] < keys[:-1]).any():
        raise ValueError("its vocabulary is not sorted")
    for table in model.tables[model.tables["high_value_count"] > 0]:
        codebook = model.cells[table["pointer"]["codebook"] :][: 2 * table["high_value_count"]]
        entries = codebook.view("u8")
        if (entries[1:] < entries[:-1]).any() or entries[-1] > table["size"]:
            raise ValueError("its compressed pointers are unsorted or out of range")
    if not _are_pointers_valid(model.get_read_only_cells(), model.tables):
        raise ValueError("its n-gram pointers are unsorted or out of range")


@kernel
def _are_pointers_valid(cells: np.ndarray, tables: np.ndarray) -> bool:
    """Return whether each table's pointers ascend, and stay within the next table."""
    for order in range(UNIGRAMS, len(tables) - 1):
        previous = high = 0
        for entry in range(to_int64(tables[order].size) + 1):
            pointer, high = read_pointer(cells, tables[order], entry, high)
            if pointer < previous:
                return False
            previous = pointer
        if previous > to_int64(tables[order + 1].size):
            return False
    return True
