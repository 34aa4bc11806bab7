"""On import, adds the pinned environments of torch and transformers to `sys.path`."""

import importlib
import sys
import warnings

from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements
from samebits._reproduce.training.config import ENVIRONMENTS

ENVIRONMENT_DIRECTORIES = list(
    Toolchain(Cache.from_environment()).provide(ToolRequirements(environments=ENVIRONMENTS)).environments.values()
)
sys.path += map(str, ENVIRONMENT_DIRECTORIES)

# On Python 3.15, this dependency of transformers emits a DeprecationWarning, which the tests make an error.
if sys.version_info >= (3, 15):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        importlib.import_module("kernels")
