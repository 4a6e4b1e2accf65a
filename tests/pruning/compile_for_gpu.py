"""Print the loads in the compiled pruning kernel. It replaces Triton's driver, so needs no GPU.

Its arguments are an architecture, and expressions for emissions.
"""

import json
import re
import sys
from collections import Counter
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fltop.pruning.cuda_kernel import launch_kernel, prune_frames


def count_loads(ptx):
    """Count the loads from global memory by their size in bytes."""
    matches = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    return Counter(int(count or 1) * int(bits) // 8 for count, bits in matches)


def compile_only(*args, warmup, **keywords):
    kernel = type(prune_frames).run(prune_frames, *args, warmup=True, **keywords)
    assert f"sm_{sys.argv[1]}" in kernel.asm["ptx"] and kernel.asm["cubin"]
    print(json.dumps(count_loads(kernel.asm["ptx"])))


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
prune_frames.run = compile_only
for expression in sys.argv[2:]:
    launch_kernel(eval(expression, vars(torch)), torch.tensor([1, 3]), 0, 8, -7.0, (4, 28), 48)
