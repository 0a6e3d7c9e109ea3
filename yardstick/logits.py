#!/usr/bin/env python3
"""Holds ferrokern's logits against those of transformers, on random checkpoints of a few layers.

usage: logits.py CHECK_DECODING [--device gpu|sim] [--soak STEPS] [--only MODEL...] [--formats FORMAT...]

CHECK_DECODING is the example of that name. For each model, transformers writes a 16-bit checkpoint and
runs it twice over a prefill and 32 decode steps: in f32, and in the checkpoint's type. Exits 1 if
ferrokern is more than twice as far from the first as the second is, by the largest error or by the root
mean square, or if the example's own checks of graph replay and of memory fail.

In a model with experts, a step does not count if its token's choice of them is a near tie in f32.
Rounding may then choose others, in any implementation.

With --formats, the projections are stored in each of those, and transformers gets the weights that the
format's own package reads from them. packers.py names the packages.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoModelForCausalLM,
    DeepseekV3Config,
    Gemma3Config,
    Gemma3TextConfig,
    GPT2Config,
    GptOssConfig,
    LlamaConfig,
    MistralConfig,
    MixtralConfig,
    Qwen2Config,
    Qwen3Config,
    Qwen3MoeConfig,
)

import packers

PROMPT_TOKENS = 150
STEPS = 32
VOCABULARY = 1003
CONTEXT = 1024
# It is shorter than the prompt, and ends inside a page of the cache.
WINDOW = 70
ALLOWED_RATIO = 2.0
# In a type's epsilons, and standard deviations of a router's scores. Rounding moves a score by about one.
NEAR_TIE = 4.0
LEAST_STEPS = 5
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
# Every shard is smaller than a model, so that the index is tested too.
SHARD_SIZE = "2MB"
FORMATS = {
    "gptq": packers.gptq(4, 128),
    "gptq-act-order": packers.gptq(4, 128, desc_act=True),
    "gptq-8": packers.gptq(8, -1),
    "gptq-v2": packers.gptq(4, 32, checkpoint_format="gptq_v2"),
    "awq": packers.awq(128),
    "packed": packers.compressed("pack", 4, "group", group_size=128),
    "packed-zeros": packers.compressed("pack", 4, "group", group_size=128, symmetric=False, actorder="group"),
    "int8": packers.compressed("int", 8, "channel"),
    "float8": packers.compressed("float", 8, "channel"),
    "block-fp8": packers.fp8([128, 128]),
    "mxfp4": packers.MXFP4,
}


def configs() -> dict[str, Any]:
    common = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    llama = {**common, "max_position_embeddings": CONTEXT, "num_hidden_layers": 3, "intermediate_size": 704}
    llama3 = {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    }
    yarn = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 128}
    return {
        "llama": LlamaConfig(
            **llama, hidden_size=384, num_attention_heads=6, num_key_value_heads=2, tie_word_embeddings=True
        ),
        "llama3": LlamaConfig(
            **llama, hidden_size=256, num_attention_heads=4, num_key_value_heads=1, head_dim=128, rope_parameters=llama3
        ),
        "yarn": LlamaConfig(**llama, hidden_size=256, num_attention_heads=4, rope_parameters=yarn),
        "gpt2": GPT2Config(**common, n_positions=CONTEXT, n_layer=3, n_embd=256, n_head=4),
        **published_widths({**common, "max_position_embeddings": CONTEXT, "num_hidden_layers": 2}),
        **mixtures({**common, "max_position_embeddings": CONTEXT, "num_hidden_layers": 2}),
    }


def mixtures(common: dict[str, Any]) -> dict[str, Any]:
    """Qwen3 30B-A3B, Mixtral 8x7B, gpt-oss 20B, and DeepSeek-V3 with an eighth of its experts."""
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    yarn |= {"original_max_position_embeddings": 128}
    return {
        "qwen3_moe": Qwen3MoeConfig(**common, head_dim=128, norm_topk_prob=True),
        "mixtral": MixtralConfig(**common),
        "gpt_oss": GptOssConfig(**common, num_local_experts=32, sliding_window=WINDOW),
        "deepseek_v3": DeepseekV3Config(**common, n_routed_experts=32, first_k_dense_replace=1, rope_parameters=yarn),
    }


def published_widths(common: dict[str, Any]) -> dict[str, Any]:
    """Qwen2.5 0.5B, Qwen3 0.6B, Mistral 7B, and Gemma 3 1B and 4B."""

    def widths(hidden: int, expanded: int, heads: int, kv_heads: int) -> dict[str, Any]:
        sizes = {"hidden_size": hidden, "intermediate_size": expanded}
        return {**common, **sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads}

    qwen = {"rope_theta": 1e6, "tie_word_embeddings": True}
    gemma = {"head_dim": 256, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    return {
        "qwen2": Qwen2Config(**widths(896, 4864, 14, 2), **qwen),
        "qwen3": Qwen3Config(**widths(1024, 3072, 16, 8), **qwen, head_dim=128),
        "mistral": MistralConfig(**widths(4096, 14336, 32, 8), sliding_window=WINDOW),
        "gemma3_text": Gemma3TextConfig(**widths(1152, 6912, 4, 1), **gemma),
        "gemma3": Gemma3Config(
            text_config={**widths(2560, 10240, 8, 4), **gemma, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            vision_config={"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1},
        ),
    }


def write_checkpoint(config: Any, dtype: torch.dtype, folder: str, device: str) -> None:
    """The default weights are too small for attention to matter, and have no biases or gains."""
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config)
    # Gemma's norms add one to their weights.
    gain = 0 if config.model_type.startswith("gemma") else 1
    for name, parameter in model.named_parameters():
        if parameter.dim() >= 2:
            parameter.normal_(0, config.get_text_config().hidden_size ** -0.5)
        else:
            parameter.normal_(0 if name.endswith("bias") else gain, 0.1)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=SHARD_SIZE)


class RouterMargin(TorchFunctionMode):  # type: ignore[misc]
    """Finds the least gap between the last token's worst chosen score and its best other one."""

    least = float("inf")

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, Tensor.topk) and args[0].dim() == 2:
            scores, k = args[0][-1].sort(descending=True).values, result[0].shape[-1]
            # Probabilities go back to the scale of their logits.
            scores = scores.log() if scores[-1] > 0 else scores
            if k < len(scores):
                self.least = min(self.least, float((scores[k - 1] - scores[k]) / scores[scores.isfinite()].std()))
        return result


def their_logits(folder: str, dtype: torch.dtype, ids: Tensor, device: str) -> tuple[Tensor, Tensor]:
    """The logits of each step, and its `RouterMargin`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).eval()
    rows, margins, cache = [], [], None
    for tokens in ids.to(device).split([PROMPT_TOKENS] + [1] * STEPS):
        with RouterMargin() as margin:
            output = model(tokens[None], past_key_values=cache, use_cache=True)
        margins.append(margin.least)
        rows.append(output.logits[0, -1].float().cpu())
        cache = output.past_key_values
    return torch.stack(rows), torch.tensor(margins)


def our_logits(arguments: argparse.Namespace, folder: str, dtype: str, ids: Tensor) -> Tensor | None:
    prompt, steps = (",".join(map(str, part.tolist())) for part in ids.split([PROMPT_TOKENS, STEPS]))
    command = [arguments.check_decoding, "--model", folder, "--device", arguments.device, "--dtype", dtype]
    command += ["--prompt", prompt, "--steps", steps, *(["--soak", str(arguments.soak)] if arguments.soak else [])]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if run.returncode != 0:
        return None
    # JSON has null for what is not finite.
    return torch.tensor([[torch.nan if x is None else x for x in row] for row in json.loads(run.stdout)])


def errors(logits: Tensor, exact: Tensor) -> tuple[float, float]:
    return float((logits - exact).abs().max()), float((logits - exact).square().mean().sqrt())


def holds(arguments: argparse.Namespace, name: str, config: Any, dtype: str, form: str | None) -> bool:
    torch.manual_seed(0)
    ids, device = torch.randint(VOCABULARY, (PROMPT_TOKENS + STEPS,)), "cuda" if arguments.device == "gpu" else "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        folder = stored = f"{scratch}/floats"
        write_checkpoint(config, DTYPES[dtype], folder, device)
        if form:
            name, stored, folder = f"{name} {form} ", f"{scratch}/quantized", f"{scratch}/dequantized"
            packers.write_twins(Path(scratch, "floats"), FORMATS[form], Path(stored), Path(folder))
        exact, margins = their_logits(folder, torch.float32, ids, device)
        counts = margins > NEAR_TIE * torch.finfo(DTYPES[dtype]).eps
        theirs = errors(their_logits(folder, DTYPES[dtype], ids, device)[0][counts], exact[counts])
        logits = our_logits(arguments, stored, dtype, ids)
    if logits is None:
        print(f"{name:12}{dtype:5} FAILED: the example did")
        return False
    ours, steps = errors(logits[counts], exact[counts]), int(counts.sum())
    passed = steps >= LEAST_STEPS and all(our <= ALLOWED_RATIO * their for our, their in zip(ours, theirs, strict=True))
    print(
        f"{name:12}{dtype:5} largest error {ours[0]:.2e} (transformers {theirs[0]:.2e}),",
        f"root mean square {ours[1]:.2e} ({theirs[1]:.2e}), over {steps} steps  {'ok' if passed else 'FAILED'}",
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description="Holds ferrokern's logits against those of transformers.")
    parser.add_argument("check_decoding", help="the path of that example")
    parser.add_argument("--device", choices=["gpu", "sim"], default="gpu")
    parser.add_argument("--soak", type=int, metavar="STEPS", help="then watch memory over this many steps")
    models = configs()
    parser.add_argument("--only", nargs="+", choices=models, help="check only these models")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[None], help="store the weights as these")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    # Groups of 128 do not divide the rows of the small models.
    usual = models if arguments.formats == [None] else published_widths({"num_hidden_layers": 2})
    cases = itertools.product(DTYPES, arguments.only or usual, arguments.formats)
    verdicts = [holds(arguments, name, models[name], dtype, form) for dtype, name, form in cases]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
