"""XLA's own count of FLOPs and bytes for compiled programs. TensorFlow does not expose it."""

import json
import sys
from pathlib import Path

import jax.extend
from jaxlib import _hlo, _jax

if __name__ == "__main__":
    backend = jax.extend.backend.get_backend("cpu")
    modules = [_hlo.hlo_module_from_text(Path(path).read_text()) for path in sys.argv[1:]]
    costs = [_jax.hlo_module_cost_analysis(backend, module) for module in modules]
    keys = {"GFLOPs": "flops", "GB accessed": "bytes accessed"}
    print(json.dumps({name: sum(c[key] for c in costs) / 1e9 for name, key in keys.items()}))
