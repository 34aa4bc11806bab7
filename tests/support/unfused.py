from unittest.mock import patch

from samebits._reproduce.exact.jit.kernel import FusedKernel


def disable_fusion():
    """Run kernels eagerly on the CPU, one torch operator at a time, as on every other device."""
    return patch.object(FusedKernel, "_run_compiled", FusedKernel._run_eager)
