#!/usr/bin/env python3
"""Prints the timings that compare.py judges as a Markdown table, for docs/performance.md.

usage: table.py CASES PEERS.json OURS.json [SUBSTRING ...]
"""

import json
import sys
from pathlib import Path

PEERS = {
    "cublas": "cuBLAS",
    "cublas bf16": "cuBLAS in `bf16`",
    "cudnn": "cuDNN",
    "cudnn or flash2 apart": "cuDNN or FlashAttention 2, a call for each shape",
    "flash2": "FlashAttention 2",
    "torch": "PyTorch",
    "torch.compile": "`torch.compile`",
}


def figure(us: float) -> str:
    return f"{us:.0f}" if us >= 100 else f"{us:#.3g}".rstrip(".")


def row(case: str, us: float | None, times: dict[str, float]) -> list[str]:
    if us is None:
        return [f"`{case}`", "not timed", "", "", ""]
    of_copy = f"{times['copy'] / us:.2f}" if "copy" in times else ""
    best = min((name for name in times if name != "copy"), key=times.__getitem__, default=None)
    if best is None:
        return [f"`{case}`", figure(us), "not timed", "", of_copy]
    peer = f"{PEERS.get(best, best)} {figure(times[best])}"
    return [f"`{case}`", figure(us), peer, f"{times[best] / us:.2f}×", of_copy]


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    cases_path, peers_path, ours_path, *filters = sys.argv[1:]
    peers, ours = (json.loads(Path(path).read_text()) for path in (peers_path, ours_path))
    cases = [words[0] for line in Path(cases_path).read_text().splitlines() if (words := line.split())]
    print("| Case | µs | Best peer, µs | Speed | Of copy |\n|---|--:|---|--:|--:|")
    for case in cases:
        if not case.startswith("#") and (not filters or any(f in case for f in filters)):
            cells = row(case, ours.get(case, {}).get("ferrokern"), peers.get(case, {}))
            print(*(f"| {cell}".rstrip() for cell in cells), "|")


if __name__ == "__main__":
    main()
