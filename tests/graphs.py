"""Small lang dirs and random graphs in OpenFst's format."""

import runpy
import sys
from pathlib import Path

import kaldifst
import numpy as np
import pytest

LOCAL_DIRECTORY = Path(__file__).resolve().parents[1] / "local"


def run_local_script(script, *arguments):
    """Run a script of local/ in this process, since importing torch takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(LOCAL_DIRECTORY / script), run_name="__main__")


def build_fst(lang, arpa, *spelling_arguments):
    run_local_script("prepare_lang.py", lang, *spelling_arguments)
    run_local_script("prepare_g.py", lang, arpa, lang / "G.fst.txt")
    run_local_script("compile_fst.py", lang, lang / "G.fst.txt")
    return lang / "HLG.fst"


def compile_fst(text):
    return kaldifst.compile(text, acceptor=False, keep_state_numbering=True)


def make_random_fst(seed, vocab_size=5):
    """Return an unsorted FST with any start state, chains of epsilons, and blank self-loops."""
    rng = np.random.default_rng(seed)
    state_count = int(rng.integers(2, 10))
    order, lines = rng.permutation(state_count).tolist(), []
    for index, state in enumerate(order):
        has_blank_self_loop = rng.random() < 0.8
        arcs = [
            (int(rng.integers(state_count)), label)
            for label in range(1 + has_blank_self_loop, vocab_size + 1)
        ]
        arcs += [(target, 0) for target in order[index + 1 :] if rng.random() < 0.3]
        for target, label in rng.permutation(arcs).tolist():
            lines.append(f"{state} {target} {label} {rng.integers(4)} {rng.normal(1):.4f}")
        lines += [f"{state} {state} 1 0"] * has_blank_self_loop
    lines += [f"{state} {rng.random():.4f}" for state in rng.choice(state_count, 2).tolist()]
    return compile_fst("\n".join(lines))


def make_random_emissions(seed, length, vocab_size=5):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (length, vocab_size))
    logits[:, 0] += 40 * (rng.random(length) < 0.5)
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)
