"""Prints a list of products like those of real models, to show that the plans hold beyond the shapes they were tuned on.

Usage: draw_products.py SEED > LIST
"""

import random
import sys

COUNT = 60
LEAST_SPEED = 0.93
MOST_ROWS = 8192


def draw(rng: random.Random) -> tuple[int, int, int]:
    """Returns M, N and K of one layer of a made-up transformer. N and K are multiples of 64."""
    hidden = 128 * rng.randint(4, 64)
    ffn = 64 * round(hidden * rng.uniform(2.5, 5.5) / 64)
    kv = 128 * max(1, hidden // 128 // rng.choice([1, 4, 8]))
    vocabulary = 64 * rng.randint(500, 2400)
    attention = [(hidden + 2 * kv, hidden), (hidden, hidden)]
    feed_forward = [(ffn, hidden), (2 * ffn, hidden), (hidden, ffn)]
    n, k = rng.choice([*attention, *feed_forward, (vocabulary, hidden)])
    return round(MOST_ROWS ** rng.random()), n, k


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rng = random.Random(sys.argv[1])
    print(f"# Drawn by draw_products.py {sys.argv[1]}. The grammar is that of cases.txt.")
    for m, n, k in sorted(draw(rng) for _ in range(COUNT)):
        print(f"{f'linear/bf16/{m}x{n}x{k}':36}{LEAST_SPEED}  -")


if __name__ == "__main__":
    main()
