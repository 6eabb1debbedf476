"""GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 folders: the tools' own, and built ones."""

import json
import shutil

import pytest
import torch
from models import zoo
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fastinf
from checkpoints.cases import DATA, assert_mapped, assert_same_weights, values_of
from fastinf.checkpoints import imported
from fastinf.kernels.weight import unpack_int4

REAL = DATA / "prequantized"
# The encoding, and the error as a share of the largest weight. The tools round to 16 bits.
FOLDERS = {
    "gptq-act-order": ("int4_fp16", 2**-8),
    "gptq-8": ("int8_grouped", 2**-8),
    "awq": ("int4_fp16", 2**-8),
    "w4a16-asymmetric": ("int4_fp16", 2**-8),
    "w8a8": ("int8_grouped", 2**-8),
    "fp8": ("int8_grouped", 2**-7),
}
GPTQ = {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}
WIDE = {"hidden_size": 64, "intermediate_size": 128}


@torch.no_grad()
def assert_runs_as_its_values(model):
    floats = type(model)(model.config).eval()
    floats.load_state_dict(values_of(model), strict=False)
    ids = zoo.tokens(2, 9)
    with zoo.runs_fused(model):
        found = model(ids.to(model.device)).logits.cpu()
    errors = (found - floats(ids).logits).norm(dim=-1) / found.norm(dim=-1)
    assert errors.median() < 0.05  # the CPU rounds inputs to 8 bits, which may change an expert


@pytest.mark.parametrize("name", FOLDERS)
def test_a_real_folder_loads_runs_and_is_saved_as_it_is(tmp_path, monkeypatch, device, name):
    monkeypatch.setattr(imported, "_STEP_ELEMENTS", 5000)
    model = fastinf.load(REAL / name, device=device, dtype=torch.float32, strict=True)
    (encoding, error), values = FOLDERS[name], values_of(model)
    rows = {k: v for k, v in load_file(REAL / "expected.safetensors").items() if k.startswith(name)}
    assert len(rows) == 7
    for key, expected in rows.items():
        weight = key.partition("/")[2]
        assert model.get_parameter(weight).encoding == encoding
        assert (model.get_parameter(weight).order is not None) == ("act-order" in name)
        assert (values[weight][5::16].cpu() - expected).abs().max() <= error * expected.abs().max()
    assert_runs_as_its_values(model)

    fastinf.save(model, tmp_path)
    saved = fastinf.load(tmp_path, strict=True)
    assert_same_weights(saved, model)
    assert_mapped(saved, tmp_path)
    torch.testing.assert_close(values_of(saved.to(device)), values, rtol=0, atol=0)


def test_calibrated_codes_are_kept():
    weight = fastinf.load(REAL / "gptq-act-order").model.layers[0].mlp.down_proj.weight
    words = load_file(REAL / "gptq-act-order/model.safetensors")[
        "model.layers.0.mlp.down_proj.qweight"
    ]
    codes = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], 1).flatten(0, 1).T
    assert unpack_int4(weight.codes).tolist() == codes[:, weight.order].tolist()


def pack(codes):
    """Eight rows of 4-bit codes to a word."""
    return (codes.unflatten(0, (-1, 8)) << torch.arange(0, 32, 4)[:, None]).sum(1).int()


def as_gptq(path, shape, *, group=32, shuffled=False):
    """Returns random GPTQ tensors for a [rows, depth] matrix, and their values."""
    rows, depth = shape
    groups = torch.arange(depth) // group
    groups = groups[torch.randperm(depth)] if shuffled else groups
    codes, zeros = torch.randint(16, (depth, rows)), torch.randint(6, 10, (depth // group, rows))
    scales = 2.0 ** torch.randint(-6, -4, zeros.shape)
    parts = {
        "qweight": pack(codes),
        "qzeros": pack(zeros.T).T,
        "scales": scales.half(),
        "g_idx": groups.int(),
    }
    values = ((codes - zeros[groups]) * scales[groups]).T
    return {f"{path}.{name}": part.contiguous() for name, part in parts.items()}, values


def as_fp8_blocks(path, shape):
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = 0.001 + 0.001 * torch.rand(-(-shape[0] // 48), -(-shape[1] // 48))
    values = codes.float() * scales.kron(torch.ones(48, 48))[: shape[0], : shape[1]]
    return {f"{path}.weight": codes, f"{path}.weight_scale_inv": scales}, values


def built(folder, family, config, quantize, *, only="", **options):
    """Writes a model whose matrices `quantize` has made. Returns their float model."""
    torch.manual_seed(0)
    model = zoo.build(family, **WIDE | options)
    model.save_pretrained(folder / "floats")
    floats, files = load_file(folder / "floats/model.safetensors"), {}
    for name, weight in floats.items():
        is_matrix = weight.dim() == 2 and any(
            own in name for own in ("_proj", ".c_", ".w1", ".w2", ".w3")
        )
        if is_matrix and only in name:
            matrix = weight.T if family == "gpt2" else weight
            parts, values = quantize(name.removesuffix(".weight"), matrix.shape)
            files |= parts
            matrix.copy_(values)
        else:
            files[name] = weight
    save_file(floats, folder / "floats/model.safetensors")
    save_file(files, folder / "model.safetensors")
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    return type(model).from_pretrained(folder / "floats")


def with_zero_biases(path, shape):
    parts, values = as_gptq(path, shape)
    return parts | {f"{path}.bias": torch.zeros(shape[0])}, values


FP8 = {"quant_method": "fp8", "weight_block_size": [48, 48]}
# The family, config, matrices and options; then the encodings that result, and whether exactly.
BUILT = {
    "AutoGPTQ's biases": ("llama", GPTQ, with_zero_biases, {}, {"int4_fp16"}, True),
    "transposed layers": ("gpt2", GPTQ, as_gptq, {}, {"int4_fp16"}, True),
    "experts": ("mixtral", GPTQ, as_gptq, {}, {"int4_fp16"}, True),
    "a part left in floats": ("llama", GPTQ, as_gptq, {"only": "q_proj"}, set(), True),
    "groups of 16": (
        "llama",
        GPTQ,
        lambda *own: as_gptq(*own, group=16),
        {},
        {"int8_grouped"},
        False,
    ),
    "orders that differ": (
        *("mixtral", GPTQ, lambda *own: as_gptq(*own, shuffled=True), {}),
        *({"int4_fp16", "int8_grouped"}, False),
    ),
    "FP8 blocks": ("llama", FP8, as_fp8_blocks, {}, {"int8_grouped"}, False),
}


@pytest.mark.parametrize("case", BUILT)
def test_built_folders(tmp_path, case):
    family, config, quantize, options, encodings, is_exact = BUILT[case]
    expected = values_of(built(tmp_path, family, config, quantize, **options))
    model = fastinf.load(tmp_path, strict=True)
    assert {own.encoding for own in model.parameters() if hasattr(own, "encoding")} == encodings
    for name, values in values_of(model).items():
        allowed = 0 if is_exact else expected[name].abs().max() / 253
        assert (values - expected[name]).abs().max() <= allowed, name
    assert_runs_as_its_values(model)


def test_mxfp4_experts(tmp_path, device):
    model = zoo.build("gpt-oss", **WIDE)
    state, expected = model.state_dict(), {}
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, rows = state.pop(name).shape
        blocks = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        state |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(state, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    loaded = fastinf.load(tmp_path, device=device, strict=True)
    for name, values in expected.items():
        assert loaded.get_parameter(name).encoding == "mxfp4"
        assert loaded.get_parameter(name).dequantize().cpu().equal(values)
    assert_runs_as_its_values(loaded)


def options(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= changes
        (folder / "config.json").write_text(json.dumps(config))

    return change


def tensor(leaf, change):
    def apply(folder):
        tensors, name = (
            load_file(folder / "model.safetensors"),
            f"model.layers.0.mlp.up_proj.{leaf}",
        )
        changed = change(tensors.pop(name, None))
        save_file(
            tensors | ({} if changed is None else {name: changed}), folder / "model.safetensors"
        )

    return apply


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-8", options(bits=3), "has bits 3; fastinf reads 4, 8"),
        ("gptq-8", options(checkpoint_format="marlin"), "has checkpoint_format 'marlin'"),
        ("awq", options(version="GEMV"), "has version 'gemv'"),
        ("fp8", options(format="nvfp4-pack-quantized"), "has format 'nvfp4-pack-quantized'"),
        ("fp8", options(transform_config={"a": 1}), "has transform_config"),
        ("fp8", options(quant_method="novel"), "has quant_method 'novel'"),
        ("gptq-8", tensor("qzeros", lambda _: None), "up_proj.qzeros is missing"),
        ("gptq-8", tensor("g_idx", lambda own: own + 2**20), "names groups other than its 2"),
        ("gptq-8", tensor("scales", lambda own: own / 0), "up_proj.weight .* not finite"),
        ("gptq-8", tensor("rotation", lambda _: torch.ones(2)), "unexpected:.*up_proj.rotation"),
        ("awq", tensor("qweight", lambda own: own.long()), "expected 2-D int32"),
        ("w4a16-asymmetric", tensor("weight_shape", lambda own: own << 40), "neither 4-bit nor"),
        ("w8a8", tensor("weight_scale", lambda own: own[:5].clone()), "5 rows of scales for 128"),
    ],
)
def test_what_is_unknown_or_damaged_is_named(tmp_path, name, change, message):
    change(shutil.copytree(REAL / name, tmp_path / name))
    with pytest.raises(ValueError, match=f"(?s){message}"):
        fastinf.load(tmp_path / name)


def test_version_2_is_written_only_when_needed_and_its_order_is_checked(tmp_path):
    fastinf.save(fastinf.replace(zoo.build("llama"), quantize="int4"), tmp_path)
    assert json.loads((tmp_path / "fastinf.json").read_text())["version"] == 1
    fastinf.save(fastinf.load(REAL / "gptq-act-order"), tmp_path)
    (path,) = tmp_path.glob("weights-*")
    save_file({k: v + k.endswith(":order") for k, v in load_file(path).items()}, path)
    with pytest.raises(ValueError, match="is not an order of one matrix's columns"):
        fastinf.load(tmp_path)


def test_resizing_never_chooses_4_bit_codes():
    model = fastinf.load(DATA / "prequantized/Q4_K_M.gguf", dtype=torch.float32)
    weight = model.model.layers[0].mlp.up_proj.weight
    before = weight.dequantize()
    weight.data = before
    assert weight.encoding == "int8_grouped"
    assert (weight.dequantize() - before).abs().max() <= before.abs().max() / 253
