"""The exported programs, as far as they can be read without JAX."""

import json
import re

from benchmarks import replay_export
from tests import jobs


def test_the_manifest_names_each_argument_and_result(zoo, tmp_path):
    replay_export.export(jobs.session(zoo.job(Hardware_xla=True, Model_recompute=True)), tmp_path)
    programs = json.loads((tmp_path / "manifest.json").read_text())["programs"]
    for name, program in programs.items():
        text = (tmp_path / f"{name}.mlir").read_text()
        given, returned = re.search(r"@main\((.*)\) -> \((.*)\)", text).groups()
        assert given.count("tensor<") == len(program["arguments"])
        assert returned.count("tensor<") == len(program["results"])
        assert not re.search(r"(?<!stable)mhlo\.(copy|input_output_alias)", text)
        if name == "update":
            assert (
                given.count("tf.aliasing_output")
                == len(set(program["results"]) & set(program["arguments"]))
                > 0
            )
        else:  # without one a layer, the GPU's compiler undoes recomputation
            assert text.count("optimization_barrier ") == 2
