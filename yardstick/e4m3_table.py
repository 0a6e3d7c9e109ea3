"""Prints PyTorch's conversions between float8_e4m3fn and wider floats, for the suite. It needs no GPU.

python yardstick/e4m3_table.py > tests/suite/quantized/e4m3_table.txt
"""

import torch

FP8 = torch.float8_e4m3fn


def main() -> None:
    patterns = torch.arange(1 << 16, dtype=torch.int32)
    halves = patterns.to(torch.int16).view(torch.float16)
    in_range = halves.abs() <= torch.finfo(FP8).max
    patterns, rounded = patterns[in_range], halves[in_range].to(FP8).view(torch.uint8)
    values = torch.arange(256, dtype=torch.uint8).view(FP8).to(torch.float32)

    print(f"# From yardstick/e4m3_table.py, with PyTorch {torch.__version__} on a CPU.")
    print("# A byte, its value, and the bits of the first and the last f16 in range that round to it.")
    for byte, value in enumerate(values.tolist()):
        sources = patterns[rounded == byte].tolist()
        ends = sources[:1] + sources[-1:]
        assert not sources or sources == list(range(ends[0], ends[1] + 1)), f"the run of {byte} has gaps"
        print(f"{byte:02x}", value, *(f"{bits:04x}" for bits in ends))


if __name__ == "__main__":
    main()
