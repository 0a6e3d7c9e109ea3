"""Random quantized weights, each with the values that its format's own project reads from it.

A format is given as its `quantization_config`. Each imports only its own package, which needs none of its extras:

    pip install --no-deps auto-gptq==0.7.1 autoawq compressed-tensors==0.13.0 gguf loguru
    pip install pydantic

Later versions of compressed-tensors have no `g_idx`. `gptq_v2` needs gptqmodel.
"""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

Config = dict[str, Any]
# A module's stored tensors, and its weight of [N, K] in f32.
Packed = tuple[dict[str, Tensor], Tensor]

GGUF_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4"]

MXFP4: Config = {"quant_method": "mxfp4"}


def gptq(bits: int, group: int, desc_act: bool = False, checkpoint_format: str = "gptq") -> Config:
    settings = {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": False}
    return {"quant_method": "gptq", **settings, "checkpoint_format": checkpoint_format}


def awq(group: int) -> Config:
    return {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}


def compressed(form: str, bits: int, strategy: str, **settings: Any) -> Config:
    kind = "float" if form == "float" else "int"
    weights = {"num_bits": bits, "type": kind, "symmetric": True, "strategy": strategy, **settings}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{form}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": f"{form}-quantized"}},
        "ignore": ["lm_head"],
    }


def fp8(block: list[int]) -> Config:
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}


def import_file(package: str, file: str) -> Any:
    """One module alone: the rest of these packages needs an older transformers."""
    found = importlib.util.find_spec(package)
    assert found and found.origin, f"{package} is not installed"
    spec = importlib.util.spec_from_file_location(Path(file).stem, Path(found.origin).parent / file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def steps(shape: Any, bits: int, k: int, dtype: torch.dtype) -> Tensor:
    """Scales that keep a product's outputs about as large as its inputs."""
    return ((0.5 + torch.rand(shape)) * 2.5 / 2**bits * k**-0.5).to(dtype)


def group_ids(k: int, group: int, is_shuffled: bool) -> Tensor:
    """The order depends only on `k`: in a real model, the projections of one input share theirs."""
    order = torch.randperm(k, generator=torch.Generator().manual_seed(k)) if is_shuffled else torch.arange(k)
    return (order // group).int()


def random_blocks(name: str, n: int, k: int, scale: float) -> Packed:
    """Blocks of the GGUF type `name`. Every bit is random, but the largest value of each block is near `scale`."""
    import gguf

    kind = gguf.GGMLQuantizationType[name]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.empty(0, size, dtype=torch.uint8)
    while len(blocks) < n * k // length:
        drawn = torch.randint(256, (4096, size), dtype=torch.uint8)
        with numpy.errstate(all="ignore"):
            largest = torch.from_numpy(gguf.dequantize(drawn.numpy(), kind)).abs().amax(1)
        blocks = torch.cat([blocks, drawn[(largest > scale / 4) & (largest < scale * 2)]])
    blocks = blocks[: n * k // length].reshape(n, -1)
    return {"blocks": blocks}, torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))


def gptq_tensors(config: Config, n: int, k: int) -> dict[str, Tensor]:
    bits, group = config["bits"], k if config["group_size"] == -1 else config["group_size"]
    return {
        "qweight": words(k * bits // 32, n),
        "qzeros": words(k // group, n * bits // 32),
        "scales": steps((k // group, n), bits, k, torch.float16),
        "g_idx": group_ids(k, group, config["desc_act"]),
    }


def by_autogptq(config: Config, n: int, k: int) -> Packed:
    tensors, bits = gptq_tensors(config, n, k), config["bits"]
    # AutoGPTQ and GPTQModel differ on a stored zero whose bits are all set, so there is none.
    fields = (tensors["qzeros"][..., None] >> torch.arange(0, 32, bits)) % 2**bits
    tensors["qzeros"] ^= ((fields == 2**bits - 1) << torch.arange(0, 32, bits)).sum(-1).int()
    source = import_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")
    layer = source.QuantLinear(bits, config["group_size"], k, n, bias=False, weight_dtype=torch.float32)
    layer.load_state_dict(tensors)
    return tensors, layer(torch.eye(k)).T


def by_gptqmodel(config: Config, n: int, k: int) -> Packed:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    tensors = gptq_tensors(config, n, k)
    layer = TorchLinear(config["bits"], config["group_size"], config["sym"], config["desc_act"], k, n).float()
    layer.load_state_dict(tensors)
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, config["bits"], torch.int32)
    # The subclass's own method compiles itself first.
    return tensors, super(TorchLinear, layer).dequantize_weight().T


def by_autoawq(config: Config, n: int, k: int) -> Packed:
    group = k if config["group_size"] == -1 else config["group_size"]
    qweight, qzeros, scales = words(k, n // 8), words(k // group, n // 8), steps((k // group, n), 4, k, torch.float16)
    values = import_file("awq", "utils/packing_utils.py").dequantize_gemm(qweight, qzeros, scales.float(), 4, group)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values.T


def by_compressed_tensors(config: Config, n: int, k: int) -> Packed:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs

    args = QuantizationArgs(**config["config_groups"]["group_0"]["weights"])
    rows, columns = args.block_structure or (1, args.group_size if args.strategy == "group" else k)
    shape = (1,) if args.strategy == "tensor" else (-(-n // rows), -(-k // columns))
    scale = steps(shape, args.num_bits, k, torch.bfloat16)
    half = 2 ** (args.num_bits - 1)
    zero = None if args.symmetric else torch.randint(-half, half, shape, dtype=torch.int8)
    g_idx = group_ids(k, columns, True) if args.actorder == "group" else None
    compressor = BaseCompressor.load_from_registry(config["format"])
    tensors = compressor.compress_weight(torch.randn(n, k) * k**-0.5, scale.float(), args, zero, g_idx)
    tensors |= {} if g_idx is None else {"weight_g_idx": g_idx}
    values = compressor.decompress_weight(tensors | {"weight_scale": scale.float()}, args)
    return tensors | {"weight_scale": scale}, values


def by_transformers(config: Config, n: int, k: int) -> Packed:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    rows, columns = config["weight_block_size"]
    scales = steps((-(-n // rows), -(-k // columns)), 8, k, torch.float32)
    # It takes only whole blocks, so ragged ones are cut from those.
    weight = (torch.randn(scales.shape[0] * rows, scales.shape[1] * columns) * 90).clamp(-448, 448)
    weight = weight.to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)
    return {"weight": weight[:n, :k], "weight_scale_inv": scales}, values[:n, :k]


def mxfp4_experts(name: str, shape: torch.Size) -> Packed:
    """All of a gpt-oss layer's, whose values transformers holds as [experts, k, n]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, k, n = shape
    blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
    # The values have a root mean square of 3.
    scales = (torch.randint(2, (experts, n, k // 32)) + 125 - (k.bit_length() - 1) // 2).to(torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def pack(config: Config, n: int, k: int) -> Packed:
    """A random weight of [n, k]."""
    packers = {
        "gptq": by_gptqmodel if config.get("checkpoint_format") == "gptq_v2" else by_autogptq,
        "awq": by_autoawq,
        "compressed-tensors": by_compressed_tensors,
        "fp8": by_transformers,
    }
    return packers[config["quant_method"]](config, n, k)


def write_twins(model: Path, config: Config, quantized: Path, dequantized: Path) -> None:
    """Writes `model` with new weights in its projections: as they are stored, and as their values."""
    floats = {name: it for file in sorted(model.glob("*.safetensors")) for name, it in load_file(file).items()}
    stored = dict(floats)
    for name in sorted(floats):
        if config == MXFP4 and name.endswith("_proj"):
            tensors, floats[name] = mxfp4_experts(name, stored.pop(name).shape)
            stored |= tensors
        elif config != MXFP4 and name.endswith(("_proj.weight", "_proj_with_mqa.weight")):
            tensors, floats[name] = pack(config, *stored.pop(name).shape)
            stored |= {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}
    settings = json.loads((model / "config.json").read_text())
    for folder, tensors, added in [(quantized, stored, {"quantization_config": config}), (dequantized, floats, {})]:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(settings | added, indent=2) + "\n")
