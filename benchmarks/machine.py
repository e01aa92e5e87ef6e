"""Print the best float32 matrix rate and memory bandwidth that torch reaches on this machine."""

import json
import timeit

import torch


def best(work) -> float:
    return min(timeit.repeat(work, number=1, repeat=8))


if __name__ == "__main__":
    size = 2048
    a, b, block = torch.randn(size, size), torch.randn(size, size), torch.ones(1 << 28)
    seconds = best(lambda: a @ b)
    if torch.backends.mkldnn.is_available():
        x, weight = a.to_mkldnn(), b.to_mkldnn()
        seconds = min(seconds, best(lambda: torch.nn.functional.linear(x, weight)))
    limits = {
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "matrix_gflops": round(2 * size**3 / seconds / 1e9, 1),
        "memory_gb_per_second": round(block.nbytes / best(block.sum) / 1e9, 1),
    }
    print(json.dumps(limits))
