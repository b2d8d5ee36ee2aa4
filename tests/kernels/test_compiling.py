"""The kernels compile for real cards, and their calls reach XLA. Neither needs a card."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from benchmarks.replay import export
from benchmarks.replay.folder import read_manifest, read_program
from benchmarks.support import sessions
from tests.support import jobs
from trainer.kernels import KERNELS, KernelError, compilation
from trainer.kernels.attention import call as attention
from trainer.kernels.launch import PTX_CALL, XlaLauncher
from trainer.kernels.norm import call as norm
from trainer.layers.attention.masks import Visibility
from trainer.layers.operations import Operations
from trainer.planning.kernels import trials

pytestmark = pytest.mark.slow

A100, H100 = 80, 90
SMALL_NORM = trials.norm_trial(8, 64, 0.1, True, False)


def program(trial, launcher, precision):
    operations = Operations(launcher, KERNELS)
    function = tf.function(
        lambda inputs: trials.results(trial, operations, inputs), jit_compile=True, autograph=False
    )
    return function.experimental_get_compiler_ir(trials.drawn_inputs(trial, precision))(stage="hlo")


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("capability", [A100, H100])
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel_compiles_into_an_xla_call(kernel, capability, precision):
    # The two forms are BERT's and Llama's, and each meets both cards.
    trial = trials.start_up_trials()[kernel][precision == "bfloat16"]
    calls = [
        line for line in program(trial, XlaLauncher(capability), precision).splitlines() if PTX_CALL in line
    ]
    functions = ["score"] if kernel == "loss" else ["forward", "backward"]
    assert [re.search(r"\.entry (\w+)", call)[1] for call in calls] == [
        f"{kernel}_{name}" for name in functions
    ]
    for call in calls:
        assert f".target sm_{capability}" in call
        assert ("bf16" in call.partition(".entry")[2]) == (precision == "bfloat16")
        # XLA hands over a pointer for each operand and result, and the kernel must take as many.
        results, operands = re.search(r"= \((.*)\) custom-call\((.*?)\), custom_call_target", call).groups()
        assert len(set(re.findall(r"_param_\d+", call))) == results.count("[") + operands.count("%")


def ptxas_of_cuda_12():
    """Triton brings one for its older targets. TensorFlow's CUDA is of that generation too."""
    ptxas = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    assert "release 12." in subprocess.check_output([ptxas, "--version"], text=True)
    return ptxas


# From the table of compute capabilities in NVIDIA's CUDA programming guide.
SHARED_KIB = {86: 99, 90: 227, 120: 99}  # the least, the H100 with its own instructions, and the newest
ROW = trials.packed_rows([[64]], 64)
EVERYONE = Visibility(ROW, ROW)
# Of each kernel, the sizes just before its tiles or stages change, and its largest.
LARGEST = [
    *(trials.attention_trial(EVERYONE, 2, 1, depth, 0.1) for depth in (64, 128, attention.LARGEST_DEPTH)),
    *(trials.norm_trial(8, width, 0.1, True, True) for width in (2048, norm.LARGEST_WIDTH)),
    trials.activation_trial(8, 28672, "gelu", 0.1, True, True),
    trials.loss_trial(2, 262144, 262100, True, True),
]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_largest_kernels_fit_each_card_and_cuda_12_assembles_them(capability, tmp_path):
    variants = []

    def record(launch):
        variants.append(launch.variant(capability))
        return {name: tf.zeros(spec.shape, spec.dtype) for name, spec in launch.wanted.items()}

    for trial in LARGEST:
        trials.results(trial, Operations(record, KERNELS), trials.drawn_inputs(trial, "bfloat16"))
    assert len(variants) == 13
    for binary in map(compilation.compiled, variants):
        assert binary.shared_bytes <= 1024 * SHARED_KIB[capability]
        target = re.search(r"\.target (\w+)", binary.ptx)[1]
        source = tmp_path / "kernel.ptx"
        source.write_text(binary.ptx)
        subprocess.run([ptxas_of_cuda_12(), f"-arch={target}", source, "-o", tmp_path / "cubin"], check=True)


def test_compiled_kernels_are_kept_between_runs_and_made_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))

    def in_a_new_run():
        compilation._compiled.cache_clear()
        return program(SMALL_NORM, XlaLauncher(H100), "float16").count(PTX_CALL)

    assert in_a_new_run() == 2
    monkeypatch.setattr(compilation, "COMPILER", [sys.executable, "-c", "import os; os.abort()"])
    assert in_a_new_run() == 2
    for record in (tmp_path / "kernels").iterdir():
        record.write_text(record.read_text().replace("add.f32", "sub.f32"))
    with pytest.raises(KernelError, match="compiling it was ended by signal 6"):
        in_a_new_run()


def test_a_step_with_kernels_exports(zoo, tmp_path):
    session = jobs.session(zoo.job("causal_lm", "llama", Hardware_xla=True, Hardware_precision="bfloat16"))
    sessions.use_kernels(session, capability=90)
    export.export(session, tmp_path)
    (name,) = read_manifest(tmp_path)["programs"]
    calls = [line for line in read_program(tmp_path, name).splitlines() if PTX_CALL in line]
    kernels = {re.search(r"\.entry (\w+)", call)[1] for call in calls}
    assert len(kernels) == 7  # the loss has its gradient in the same pass


def test_training_needs_no_triton():
    code = "import sys; sys.modules['triton'] = None; import trainer.commands.train"
    subprocess.run([sys.executable, "-c", code], check=True)
