"""How `make accelerators` counts a compiled program, on one small enough to count by hand."""

import pytest

from benchmarks.accelerators import compiler, hlo

PROGRAM = """
%fused (a: f16[8]) -> f16[8] {
  ROOT %inner = f16[8]{0} negate(%a)
}

ENTRY %main (x: f16[4,8], mask: pred[32]) -> (f32[4,8], s8[]) {
  %x = f16[4,8]{1,0} parameter(0)
  %mask = pred[32]{0} parameter(1)
  %square = f16[4,8]{1,0} multiply(%x, %x), backend_config={"estimated_cycles":"70"}
  %flat = f16[32]{0} bitcast(%square)
  ROOT %both = (f32[4,8]{1,0}, s8[]) fusion(%flat, %mask), backend_config={"estimated_cycles":"5"}
}
"""


def test_each_kernel_counts_its_inputs_once_and_its_outputs():
    assert hlo.bytes_moved(PROGRAM) == (64 + 64) + (64 + 32 + 128 + 1)
    assert hlo.cycles(PROGRAM) == 75
    with pytest.raises(ValueError, match="cannot be counted"):
        hlo.bytes_moved(PROGRAM.replace("multiply", "while"))


def test_the_cache_ignores_names_but_not_computations():
    program = 'func @step_12(%a) { call @relu_7(%a) loc(#loc3) }\n#loc3 = loc("a.py":1)\n'
    renamed = program.replace("_12", "_40").replace("a.py", "b.py")
    assert compiler.without_names(renamed) == compiler.without_names(program)
    recursive = program.replace("relu_7", "step_12")
    assert compiler.without_names(recursive) != compiler.without_names(program)
