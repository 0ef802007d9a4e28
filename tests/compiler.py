"""Most tests spend their time compiling tiny programs, which XLA does several times faster unoptimised."""

import os

import jax
from jax.extend.backend import get_compile_options

# By flag: the cheap value, and XLA's default.
FLAGS = {"xla_backend_optimization_level": (0, 3), "xla_cpu_parallel_codegen_split_count": (1, 32)}
if jax.__version_info__ < (0, 11):  # Later versions abort on this flag.
    FLAGS["xla_cpu_use_fusion_emitters"] = ("false", "true")

_GIVEN = os.environ.get("XLA_FLAGS", "")
_cheap = None


def choose(cheap):
    """Holds for this process, and for the processes that it starts from now on."""
    global _cheap
    if cheap == _cheap:
        return
    _cheap = cheap
    flags = " ".join(f"--{name}={values[0 if cheap else 1]}" for name, values in FLAGS.items())
    # XLA reads the variable only once unless it is told otherwise, and keeps a value that is left out.
    os.environ["XLA_FLAGS"] = f"--xla_flags_reset=true {flags} {_GIVEN}"
    get_compile_options(num_replicas=1, num_partitions=1)
    os.environ["XLA_FLAGS"] = f"{flags} {_GIVEN}" if cheap else _GIVEN
    jax.clear_caches()  # The two compilers round differently, and tests compare bits between processes.
