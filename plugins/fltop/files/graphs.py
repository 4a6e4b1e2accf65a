"""Reading decoding graphs without k2 or OpenFst: HLG.pt, binary FSTs and words.txt.

Both graph formats are returned in k2's representation. The input labels of a binary FST, as icefall
and sherpa-onnx write it, are token ids plus one, because 0 is epsilon. kaldifst is not used: it
returns arcs one at a time, which takes seconds for an HLG, and it trusts a damaged file's counts.
"""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from fltop.files.text import FilePath, read_text, split_fields
from fltop.files.torch_archives import Ragged, load_torch_file
from fltop.runtime.jit import allocating_kernel, kernel, to_int64

K2_ARC = np.dtype(
    [("source", np.int32), ("target", np.int32), ("label", np.int32), ("score", np.float32)],
    align=True,
)
K2_ARC_FIELD_COUNT = len(K2_ARC.descr)
FINAL_LABEL = -1  # Labels the arcs into k2's single final state.
EPSILON_LABEL = -2  # Labels an arc that consumes no frame. k2's graphs have none; their 0 is blank.

OPENFST_MAGIC = struct.pack("<i", 2125659606)

_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS, _IS_ALIGNED = 1, 2, 4  # The flags in an FST's header.
_ALIGNMENT_BYTES = 16
_FST_ARC = np.dtype([("input", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("target", "<i4")])
_FST_STATE = np.dtype(
    [("final_cost", "<f4"), ("first_arc", "<u4"), ("arc_count", "<u4"), ("epsilons", "<u4", 2)]
)


class GraphFile(NamedTuple):
    attributes: dict[str, Any]  # In the format of `k2.Fsa.as_dict`.
    arcs: np.ndarray  # (arc_count, 4) int32, with the fields of K2_ARC.
    words: dict[int, str] | None = None  # The output symbol table of a binary FST, if it has one.
    label_shift: int = 0  # The file's input labels minus those of `arcs`.

    def get_output_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `(starts, labels)`: arc `a` outputs the words `labels[starts[a] : starts[a + 1]]`.

        Epsilon and the final -1 are omitted. `starts` also covers a sentinel arc without output.
        """
        aux_labels = self.attributes["aux_labels"]
        is_ragged = isinstance(aux_labels, Ragged)
        values = aux_labels.values if is_ragged else aux_labels
        starts = np.append(0, np.cumsum(values > 0, dtype=np.int32))
        starts = starts[aux_labels.row_splits] if is_ragged else starts
        return np.append(starts, starts[-1]).astype(np.int32), values[values > 0]


def read_word_table(path: FilePath) -> dict[int, str]:
    words: dict[int, str] = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if fields := split_fields(line):
            if len(fields) != 2 or not fields[1].isdecimal():
                raise ValueError(f"{path}, line {line_number}: expected `word id`, found {line!r}")
            if words.setdefault(int(fields[1]), fields[0]) != fields[0]:
                raise ValueError(f"{path}, line {line_number}: id {fields[1]} has a second word")
    return words


def read_k2_graph(path: FilePath) -> GraphFile:
    """Read one graph that was saved by `torch.save(graph.as_dict(), path)`."""
    attributes = load_torch_file(path)
    arcs: Any = attributes.get("arcs") if isinstance(attributes, dict) else None
    if not _is_int32_array(arcs, 1) and not _is_int32_array(arcs, 2):
        raise ValueError(f"{path} is not a k2 graph: it has no arcs")
    if arcs.ndim == 1:  # An FsaVec. Its header is the FSA count, 0, and two arrays of row splits.
        count = (len(arcs) - 6) // 4
        if count < 0 or arcs[[0, 2, 4, 5]].tolist() != [1, 0, 0, count] or len(arcs) % 4 != 2:
            raise ValueError(f"{path} must contain exactly one graph")
        arcs = arcs[6:].reshape(-1, K2_ARC_FIELD_COUNT)
    if not _are_valid_arcs(arcs):
        raise ValueError(f"{path} is empty or damaged: its arcs do not form a k2 graph")
    for name, value in attributes.items():
        if name != "arcs" and not _is_valid_attribute(name, value, len(arcs)):
            raise ValueError(f"{path} is damaged: {name} does not fit its {len(arcs):,} arcs")
    return GraphFile(attributes, arcs)


def _is_int32_array(value: object, ndim: int) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.int32 and value.ndim == ndim


def _are_valid_arcs(arcs: np.ndarray) -> bool:
    """k2 requires `arcs` sorted by source, with label -1 on exactly those into the last state."""
    if arcs.shape[1] != K2_ARC_FIELD_COUNT or not len(arcs):
        return False
    sources, targets, labels, _ = arcs.T
    return bool(
        min(sources[0], targets.min(), labels.min() - FINAL_LABEL) >= 0
        and (sources[1:] >= sources[:-1]).all()
        and sources[-1] < targets.max()
        and ((labels == FINAL_LABEL) == (targets == targets.max())).all()
    )


def _is_valid_attribute(name: str, value: object, arc_count: int) -> bool:
    if isinstance(value, Ragged):
        splits = value.row_splits
        return (
            _is_int32_array(splits, 1)
            and _is_int32_array(value.values, 1)
            and len(splits) == arc_count + 1
            and (splits[0], splits[-1]) == (0, len(value.values))
            and bool((splits[1:] >= splits[:-1]).all())
        )
    if name == "aux_labels" and not _is_int32_array(value, 1):
        return False
    return not isinstance(value, np.ndarray) or value.shape[:1] == (arc_count,)


def is_openfst(path: FilePath) -> bool:
    with open(path, "rb") as file:
        return file.read(len(OPENFST_MAGIC)) == OPENFST_MAGIC


def read_openfst(content: bytes, name: object) -> GraphFile:
    """Parse the vector or const FST in `content`. `name` identifies it in error messages."""
    file = io.BytesIO(content)
    try:
        file.seek(len(OPENFST_MAGIC))
        fst_type, arc_type = _read_string(file), _read_string(file)
        if fst_type not in ("vector", "const") or arc_type not in ("standard", "log"):
            raise ValueError(
                f"it is a {fst_type[:20]!r} FST of {arc_type[:20]!r} arcs; "
                "expected a vector or const FST of standard or log arcs"
            )
        _version, flags, _properties, start, state_count, arc_count = _read_struct(file, "<iiQqqq")
        if flags & _HAS_INPUT_SYMBOLS:
            _read_symbol_table(file)
        words = _read_symbol_table(file) if flags & _HAS_OUTPUT_SYMBOLS else None
        if fst_type == "vector":
            states, arcs = _read_vector_fst(file, state_count)
        else:
            states = _read_array(file, _FST_STATE, state_count, flags)
            arcs = _read_array(file, _FST_ARC, arc_count, flags)
        _validate_fst(states, arcs, start)
        return _convert_to_k2(states, arcs, start)._replace(words=words)
    except (struct.error, OverflowError, EOFError):
        raise ValueError(f"{name} is truncated or damaged") from None
    except ValueError as error:
        raise ValueError(f"{name} is not a valid decoding graph: {error}") from None


def _read_struct(file: io.BytesIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _read_string(file: io.BytesIO) -> str:
    return file.read(*_read_struct(file, "<I")).decode(errors="replace")


def _read_symbol_table(file: io.BytesIO) -> dict[int, str]:
    _magic, _name = _read_struct(file, "<i"), _read_string(file)
    _next_label, count = _read_struct(file, "<qq")
    pairs = ((_read_string(file), _read_struct(file, "<q")[0]) for _ in range(count))
    return {label: symbol for symbol, label in pairs}


def _read_array(file: io.BytesIO, dtype: np.dtype, count: int, flags: int) -> np.ndarray:
    if flags & _IS_ALIGNED:
        file.read(-file.tell() % _ALIGNMENT_BYTES)
    content = file.read(count * dtype.itemsize)
    if len(content) != count * dtype.itemsize:
        raise EOFError
    return np.frombuffer(content, dtype)


def _read_vector_fst(file: io.BytesIO, expected_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `(states, arcs)`. `expected_count` counts states; it is -1 if written to a pipe."""
    content = file.read()
    data = np.frombuffer(content, "<u4", len(content) // 4)
    states, arcs = np.empty((len(data) // 3, 5), np.uint32), np.empty(len(data), np.uint32)
    state_count, arcs_size = _deinterleave_states(data, states, arcs)
    if state_count < 0 or expected_count not in (state_count, -1):
        raise EOFError
    return states[:state_count].view(_FST_STATE)[:, 0], arcs[:arcs_size].view(_FST_ARC)


@kernel
def _deinterleave_states(data: np.ndarray, states: np.ndarray, arcs: np.ndarray) -> tuple[int, int]:
    """Copy a vector FST's uint32 `data` into `states` and `arcs`, in the layout of a const FST.

    In `data`, a state is its final cost, a 64-bit arc count and four values for each arc. Return
    the lengths written to `states` and `arcs`; the first is -1 if `data` is malformed.
    """
    offset = state_count = arcs_size = 0
    while offset + 3 <= len(data):
        stop = offset + 3 + 4 * to_int64(data[offset + 1])
        if data[offset + 2] or stop > len(data):
            break
        states[state_count, 0], states[state_count, 1] = data[offset], arcs_size // 4
        states[state_count, 2] = data[offset + 1]
        for value in data[offset + 3 : stop]:
            arcs[arcs_size], arcs_size = value, arcs_size + 1
        offset, state_count = stop, state_count + 1
    return (state_count if offset == len(data) else -1), arcs_size


def _validate_fst(states: np.ndarray, arcs: np.ndarray, start: int) -> None:
    if not (0 <= start < len(states) and (states["final_cost"] != np.inf).any()):
        raise ValueError("it accepts nothing, because it has no start state or no final state")
    counts = states["arc_count"].astype(np.int64)
    if counts.sum() != len(arcs) or (states["first_arc"] != counts.cumsum() - counts).any():
        raise ValueError(f"it is damaged: its states do not partition its {len(arcs):,} arcs")
    min_value = min(arcs[field].min(initial=0) for field in ("input", "output", "target"))
    if min_value < 0 or arcs["target"].max(initial=0) >= len(states):
        raise ValueError(
            f"it is damaged: states must be in [0, {len(states)}) and labels >= 0, got maximum "
            f"state {arcs['target'].max()} and minimum state or label {min_value}"
        )


def _convert_to_k2(states: np.ndarray, fst_arcs: np.ndarray, start: int) -> GraphFile:
    """Make state 0 the start, add a single final state, and sort the arcs by source and label."""
    state_ids = np.arange(len(states), dtype=np.int32)
    state_ids[[0, start]] = start, 0
    finals = np.flatnonzero(states["final_cost"] != np.inf)
    arcs = np.empty((len(fst_arcs) + len(finals), K2_ARC_FIELD_COUNT), np.int32)
    inner_arcs, final_arcs = np.split(arcs.view(K2_ARC)[:, 0], [len(fst_arcs)])
    inner_arcs["source"] = state_ids.repeat(states["arc_count"].astype(np.int64))
    inner_arcs["target"] = state_ids[fst_arcs["target"]]
    inner_arcs["label"] = np.where(fst_arcs["input"], fst_arcs["input"] - 1, EPSILON_LABEL)
    inner_arcs["score"] = -fst_arcs["cost"]
    final_arcs["source"], final_arcs["target"] = state_ids[finals], len(states)
    final_arcs["label"], final_arcs["score"] = FINAL_LABEL, -states["final_cost"][finals]
    aux_labels = np.append(fst_arcs["output"], np.full(len(finals), FINAL_LABEL, np.int32))

    sources, labels = arcs[:, 0].astype(np.int64), arcs[:, 2].astype(np.uint32)
    order = np.argsort(sources << 32 | labels, kind="stable")
    arcs = arcs.take(order, axis=0)
    if _has_cycle(arcs[arcs[:, 2] == EPSILON_LABEL], len(states)):
        raise ValueError("its epsilon arcs form a cycle; input labels must be token ids plus one")
    return GraphFile({"aux_labels": aux_labels[order]}, arcs, label_shift=1)


@allocating_kernel
def _has_cycle(arcs: np.ndarray, state_count: int) -> bool:
    """Run Kahn's topological sort on `arcs`, which are sorted by source."""
    in_degrees = np.bincount(arcs[:, 1], minlength=state_count)
    first_arcs = np.bincount(arcs[:, 0] + 1, minlength=state_count + 1).cumsum()
    stack = list(np.flatnonzero(in_degrees == 0))
    while stack:
        state = stack.pop()
        for target in arcs[first_arcs[state] : first_arcs[state + 1], 1]:
            in_degrees[target] -= 1
            if in_degrees[target] == 0:
                stack.append(np.int64(target))
    return bool(in_degrees.any())
