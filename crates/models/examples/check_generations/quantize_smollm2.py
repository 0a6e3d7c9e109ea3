#!/usr/bin/env python3
"""Has llama.cpp quantize SmolLM2, and writes the greedy tokens of transformers for each file to quantized.jsonl.

usage: quantize_smollm2.py CONVERT_HF_TO_GGUF LLAMA_QUANTIZE FOLDER

The first two are the paths of llama.cpp's tools, and the files go to FOLDER. It needs transformers and gguf.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = ["Q4_K_M", "Q5_K_M", "Q8_0"]
PROMPTS = ["1, 2, 3, 4,", "Tuesday, Wednesday, Thursday,", "The quick brown fox"]
TOKENS = 12


def greedy(model: Any, tokenizer: Any, prompt: str) -> dict[str, Any]:
    ids = tokenizer.encode(prompt)
    tokens: list[int] = []
    margins = []
    for _ in range(TOKENS):
        best = model(torch.tensor([ids + tokens])).logits[0, -1].topk(2)
        tokens.append(int(best.indices[0]))
        margins.append(round(float(best.values[0] - best.values[1]), 3))
    return {"prompt": prompt, "ids": ids, "tokens": tokens, "margins": margins, "text": tokenizer.decode(tokens)}


def main() -> None:
    converter, quantizer, folder = sys.argv[1:]
    torch.set_grad_enabled(False)
    source = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    whole = Path(folder, "SmolLM2-135M-Instruct-BF16.gguf")
    whole.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([sys.executable, converter, source, "--outfile", whole, "--outtype", "bf16"], check=True)
    tokenizer = AutoTokenizer.from_pretrained(source)
    with Path(__file__).with_name("quantized.jsonl").open("w") as lines:
        for kind in TYPES:
            file = whole.name.replace("BF16", kind)
            subprocess.run([quantizer, whole, whole.with_name(file), kind], check=True)
            model = AutoModelForCausalLM.from_pretrained(folder, gguf_file=file, dtype=torch.float32)
            for prompt in PROMPTS:
                print(json.dumps({"model": file, **greedy(model, tokenizer, prompt)}), file=lines)


if __name__ == "__main__":
    main()
