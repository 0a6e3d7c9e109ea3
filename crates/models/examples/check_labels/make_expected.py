#!/usr/bin/env python3
"""Writes expected.json: the five likeliest labels that transformers and timm give for a few photographs.

usage: make_expected.py FOLDER

FOLDER is scikit-image's data folder. It also writes ImageNet's names, as timm has them, for the models that have none.
The script needs torch, torchvision, transformers 5 and timm.
"""

import json
import sys
from pathlib import Path

import timm
import torch
import transformers as tf
from PIL import Image

HERE = Path(__file__).parent
PHOTOGRAPHS = ["chelsea.png", "coffee.png", "rocket.jpg"]
MODELS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"]
IMAGENET = [timm.data.ImageNetInfo().index_to_description(index) for index in range(1000)]


def run(name: str, pictures: list[Image.Image]) -> tuple[torch.Tensor, list[str]]:
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(torch.stack([transform(picture) for picture in pictures])), IMAGENET
    model = tf.AutoModelForImageClassification.from_pretrained(name).eval()
    logits = model(**tf.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")).logits
    return logits, [model.config.id2label[index] for index in range(logits.shape[1])]


def main() -> None:
    torch.set_grad_enabled(False)
    pictures, expected = [Image.open(Path(sys.argv[1], name)).convert("RGB") for name in PHOTOGRAPHS], {}
    for name in MODELS:
        logits, labels = run(name, pictures)
        tops = zip(*(part.tolist() for part in logits.softmax(-1).topk(5)), strict=True)
        rows = [[(labels[index], round(value, 4)) for value, index in zip(*top, strict=True)] for top in tops]
        expected[name] = dict(zip(PHOTOGRAPHS, rows, strict=True))
    lines = [f" {json.dumps(name)}: {json.dumps(rows)}" for name, rows in expected.items()]
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (HERE.parents[1] / "src/classify/imagenet.txt").write_text("\n".join(IMAGENET) + "\n")


if __name__ == "__main__":
    main()
