"""Reads Hugging Face folders of GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 weights.

Each format keeps a matrix as several tensors beside its module's name. A reader takes those out,
and puts one lazy matrix under the parameter's name. Activations are never quantised, so any scales
that the file has for them, or for the KV cache, are dropped.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastinf.checkpoints.imported import CodedMatrix, ImportedTensor
from fastinf.checkpoints.lazy import LazyTensor, Tensors
from fastinf.errors import Unsupported
from fastinf.kernels.weight import GROUP, Encoding
from fastinf.quant.blocks import Blocks

_ACTIVATIONS = re.compile(r"\.((input|output)_(scale|zero_point)|[qkv]_(scale|zero_point))$")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # in a word, of each of eight output features

Rows = Callable[[Tensor], Tensor]  # reads the rows with these indices
Options = Mapping[str, Any]  # a config's `quantization_config`


class Scheme(NamedTuple):
    """How a folder is quantised."""

    encoding: Encoding  # that of most matrices
    read: Callable[[Tensors], None]  # replaces the format's tensors, in place

    def weights(self, tensors: Tensors, model: nn.Module) -> Tensors:
        """Returns the files' tensors, with each quantised matrix as one `ImportedTensor`."""
        found = {name: own for name, own in tensors.items() if not _ACTIVATIONS.search(name)}
        self.read(found)
        # AutoGPTQ gives every quantised layer a bias: zeros, where the model has none.
        biased = {name.split(".")[-2] for name in model.state_dict() if name.endswith(".bias")}
        for path in _paths(found, ".bias"):
            is_spare = f"{path}.qweight" in tensors and path.rpartition(".")[2] not in biased
            if is_spare and not found[f"{path}.bias"].read().any():
                del found[f"{path}.bias"]
        return found


def scheme_of(options: Options) -> Scheme:
    """Returns the scheme that a config states, or raises `Unsupported` with what it is."""
    method = _expect("quant_method", options, "gptq", "awq", "compressed-tensors", "fp8", "mxfp4")
    if method == "gptq":
        key = "checkpoint_format" if "checkpoint_format" in options else "format"
        layout = _expect(key, options, None, "gptq", "gptq_v2")
        _expect("pack_dtype", options, None, "int32")
        bits = int(_expect("bits", options, 4, 8))
        return Scheme(_encoding(bits), partial(_gptq, options, layout != "gptq_v2"))
    if method == "awq":
        _expect("bits", options, None, 4)
        for key in ("version", "format"):
            _expect(key, options, None, "gemm")
        return Scheme(_encoding(4), _awq)
    if method == "mxfp4":
        return Scheme("mxfp4", _mxfp4)
    if method == "fp8":
        return Scheme(_encoding(8), partial(_unpacked, options.get("weight_block_size")))
    return _compressed_tensors(options)


def _expect(key: str, options: Options, *known: object) -> Any:
    value = options.get(key)
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        listed = ", ".join(str(own) for own in known if own is not None) or "none"
        raise Unsupported(
            f"its quantization_config has {key} {value!r:.60}; fastinf reads {listed}"
        )
    return value


def _encoding(bits: int) -> Encoding:
    return "int4_fp16" if bits == 4 else "int8_grouped"


def _paths(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _take(tensors: Tensors, name: str, shape: tuple[int, ...] | None = None) -> LazyTensor:
    if name not in tensors:
        raise ValueError(f"{name} is missing")
    if shape is not None and tensors[name].shape != shape:
        raise ValueError(f"{name} is {list(tensors[name].shape)}, expected {list(shape)}")
    return tensors.pop(name)


def _words(tensors: Tensors, name: str, shape: tuple[int, ...] | None = None) -> LazyTensor:
    words = _take(tensors, name, shape)
    if (words.meta.dtype, words.meta.dim()) != (torch.int32, 2):
        raise ValueError(f"{name} is {words.meta.dtype} {list(words.shape)}, expected 2-D int32")
    return words


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Splits each word of the last dimension into its fields, from the lowest bits up."""
    packed = words.contiguous().view(torch.uint8)
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _across(words: Tensor, rows: Tensor, bits: int, places: Tensor | None = None) -> Tensor:
    """Returns [rows, n] fields of [n, words], in which a word holds those of several rows."""
    each = 32 // bits
    shifts = (rows % each if places is None else places[rows % each]).int() * bits
    return (words[:, rows // each] >> shifts & (1 << bits) - 1).T.to(torch.uint8)


def _even_groups(name: str, depth: int, groups: int, size: Any = None) -> Tensor:
    """Returns each column's group, where groups of one size follow one another."""
    if not (isinstance(size, int) and size > 0 and -(-depth // size) == groups):
        if not groups or depth % groups:
            raise ValueError(f"{name} has {groups} groups of scales for {depth} columns")
        size = depth // groups
    return torch.arange(depth) // size


def _listed_groups(name: str, indices: LazyTensor, groups: int) -> Tensor:
    found = indices.read().long()
    if found.numel() and not 0 <= found.min() <= found.max() < groups:
        raise ValueError(f"{name} names groups other than its {groups}")
    return found


def _matrix(
    count: int, group_of: Tensor, bits: int | None, codes: Rows, scales: Rows, zeros: Rows | int
) -> ImportedTensor:
    """Returns ``scales * (codes - zeros)``, where column c has those of group ``group_of[c]``.

    The columns are sorted by group. If each 32 then share one, and the codes are integers of `bits`
    bits, they are kept.
    """
    depth = len(group_of)
    ordered, order = group_of.sort(stable=True)
    firsts = ordered[::GROUP]
    is_blocked = bits and torch.equal(firsts.repeat_interleave(GROUP)[:depth], ordered)
    is_sorted = torch.equal(ordered, group_of)

    def values(rows: Tensor) -> Tensor:
        zero = zeros if isinstance(zeros, int) else zeros(rows)[:, group_of]
        return (codes(rows)[:, :depth].float() - zero) * scales(rows).float()[:, group_of]

    def blocks(rows: Tensor) -> Blocks:
        own = codes(rows)[:, :depth] if is_sorted else codes(rows)[:, order]
        own = pad(own, (0, -depth % GROUP)).unflatten(1, (-1, GROUP))
        zero = zeros if isinstance(zeros, int) else zeros(rows).short()[:, firsts, None]
        return Blocks(own, scales(rows).float()[:, firsts, None], zero)

    if not (bits and is_blocked):
        return ImportedTensor.of(CodedMatrix((count, depth), values, "int8_grouped"))
    kept = None if is_sorted else order.int()
    return ImportedTensor.of(CodedMatrix((count, depth), blocks, _encoding(bits), kept))


def _gptq(options: Options, zeros_less_one: bool, tensors: Tensors) -> None:
    def matrix(path: str) -> ImportedTensor:
        packed, scales = _words(tensors, f"{path}.qweight"), _take(tensors, f"{path}.scales")
        (groups, count), zeros = scales.shape, _words(tensors, f"{path}.qzeros")
        bits = 32 * zeros.shape[1] // count  # which a config may override for some modules
        if bits not in (4, 8) or (len(zeros.meta), packed.shape[1]) != (groups, count):
            raise ValueError(f"{path} has the shapes of neither 4-bit nor 8-bit GPTQ")
        depth = len(packed.meta) * 32 // bits
        if f"{path}.g_idx" in tensors:
            group_of = _listed_groups(path, _take(tensors, f"{path}.g_idx", (depth,)), groups)
        else:
            group_of = _even_groups(path, depth, groups, options.get("group_size"))
        ones = zeros_less_one * (0x11111111 if bits == 4 else 0x01010101)
        return _matrix(
            count,
            group_of,
            bits,
            lambda rows: _unpack(packed.read()[:, rows].T, bits),
            lambda rows: scales.read()[:, rows].T,
            lambda rows: _across(zeros.read() + ones, rows, bits),
        )

    tensors |= {f"{path}.weight": matrix(path) for path in _paths(tensors, ".qweight")}


def _awq(tensors: Tensors) -> None:
    def matrix(path: str) -> ImportedTensor:
        packed, scales = _words(tensors, f"{path}.qweight"), _take(tensors, f"{path}.scales")
        (groups, count), (depth, words) = scales.shape, packed.shape
        zeros, places = (
            _words(tensors, f"{path}.qzeros", (groups, words)),
            torch.tensor(_AWQ_NIBBLES),
        )
        if count != 8 * words:
            raise ValueError(f"{path} does not have the shapes of 4-bit AWQ")
        return _matrix(
            count,
            _even_groups(path, depth, groups),
            4,
            lambda rows: _across(packed.read(), rows, 4, places),
            lambda rows: scales.read()[:, rows].T,
            lambda rows: _across(zeros.read(), rows, 4, places),
        )

    tensors |= {f"{path}.weight": matrix(path) for path in _paths(tensors, ".qweight")}


def _mxfp4(tensors: Tensors) -> None:
    def matrix(path: str) -> ImportedTensor:
        packed = _take(tensors, f"{path}_blocks")
        experts, count, groups, width = packed.shape
        exponents = _take(tensors, f"{path}_scales", (experts, count, groups))
        if (width, packed.meta.dtype, exponents.meta.dtype) != (16, torch.uint8, torch.uint8):
            raise ValueError(f"{path} does not have the shapes and dtypes of MXFP4")

        def blocks(rows: Tensor) -> Blocks:
            codes, own = (part.read().flatten(0, 1)[rows] for part in (packed, exponents))
            return Blocks.of_mxfp4(_unpack(codes, 4), own[..., None])

        coded = CodedMatrix((experts * count, groups * GROUP), blocks, "mxfp4")
        return ImportedTensor.of(coded, [experts])

    tensors |= {path: matrix(path) for path in _paths(tensors, "_blocks")}


def _compressed_tensors(options: Options) -> Scheme:
    formats = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    _expect("format", options, *formats, "mixed-precision")
    _expect("format", options.get("sparsity_config") or {}, None, "dense")
    _expect("transform_config", {"transform_config": options.get("transform_config") or None}, None)
    bits, block = 8, None
    for group in options["config_groups"].values():
        _expect("format", group, None, *formats)
        if weights := group.get("weights"):
            sizes = (4, 8) if _expect("type", weights, "int", "float") == "int" else (8,)
            bits = min(bits, _expect("num_bits", weights, *sizes))
            _expect("strategy", weights, "tensor", "channel", "group", "block")
            block = weights.get("block_structure") or block

    def read(tensors: Tensors) -> None:
        for path in _paths(tensors, ".weight_packed"):
            tensors[f"{path}.weight"] = _packed(tensors, path)
        _unpacked(block, tensors)

    return Scheme(_encoding(bits), read)


def _packed(tensors: Tensors, path: str) -> ImportedTensor:
    """Reads compressed-tensors' packed integers, which count from the middle of their range."""
    packed = _words(tensors, f"{path}.weight_packed")
    count, depth = _take(tensors, f"{path}.weight_shape", (2,)).read().tolist()
    bits = next((own for own in (4, 8) if packed.shape == (count, -(-depth * own // 32))), None)
    if bits is None:
        raise ValueError(f"{path} has the shapes of neither 4-bit nor 8-bit codes")
    scales, group_of = _scales(tensors, path, (count, depth), None)
    middle, points = 1 << bits - 1, tensors.pop(f"{path}.weight_zero_point", None)

    def zeros(rows: Tensor) -> Tensor:
        assert points
        if points.meta.dtype == torch.int32:
            return _across(points.read().T, rows, bits)
        return _for_rows(points, 1, rows).short() + middle

    def codes(rows: Tensor) -> Tensor:
        return _unpack(packed.read()[rows], bits)

    return _matrix(count, group_of, bits, codes, scales, zeros if points else middle)


def _unpacked(block: Any, tensors: Tensors) -> None:
    """Reads the int8 and FP8 matrices. `block` has the rows and columns that may share a scale."""

    def matrix(path: str) -> ImportedTensor:
        codes = _take(tensors, f"{path}.weight")
        count, depth = codes.shape
        scales, group_of = _scales(tensors, path, (count, depth), block)
        points = tensors.pop(f"{path}.weight_zero_point", None)
        if codes.meta.dtype == torch.int8:
            zeros = partial(_for_rows, points, 1) if points else 0
            return _matrix(count, group_of, 8, lambda rows: codes.read()[rows], scales, zeros)
        return _matrix(count, group_of, None, lambda rows: codes.read()[rows], scales, 0)

    coded = [
        path for path in _paths(tensors, ".weight") if tensors[f"{path}.weight"].meta.itemsize == 1
    ]
    tensors |= {f"{path}.weight": matrix(path) for path in coded}


def _scales(tensors: Tensors, path: str, shape: tuple[int, int], block: Any) -> tuple[Rows, Tensor]:
    """Takes out a matrix's scales. Returns their reader, and the group of each column."""
    name = f"{path}.weight_scale_inv"  # which, despite its name, also multiplies
    scales = _take(tensors, name if name in tensors else f"{path}.weight_scale")
    if not scales.meta.is_floating_point():
        raise ValueError(f"{path} has {scales.meta.dtype} scales, expected floats")
    (count, depth), (bands, groups) = shape, (*scales.shape, 1, 1)[:2]
    height, width = block if block and bands != count else (1, None)
    if bands not in (1, -(-count // height)):
        raise ValueError(f"{path} has {bands} rows of scales for {count} rows")
    listed = tensors.pop(f"{path}.weight_g_idx", None)
    if listed and listed.shape == (depth,) and listed.read().max() >= 0:  # unused, it is all -1
        return partial(_for_rows, scales, height), _listed_groups(path, listed, groups)
    return partial(_for_rows, scales, height), _even_groups(path, depth, groups, width)


def _for_rows(tensor: LazyTensor, height: int, rows: Tensor) -> Tensor:
    """Returns [rows, groups] of a tensor with one row for all, or for each `height` of them."""
    values = tensor.read().reshape(max(tensor.shape[:1], default=1), -1)
    return values[rows // height if len(values) > 1 else 0 * rows]
