"""The configuration of distributed training. Recipe loading imports this module, so it must not import torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from samebits._reproduce.training.config import CorpusDataConfig, OptimizerConfig

DEV_SUITE = "dev"
"""The validation suite made of the training corpus's dev split."""


@dataclass(frozen=True, kw_only=True)
class DistributedConfig:
    """What the coordinator and the workers compute. The `cluster` step documents the fields of the same names."""

    optimizer: OptimizerConfig
    data: CorpusDataConfig
    exact: bool
    suites: list[str]
    """The names of the additional validation suites. Each corpus is in the input subdirectory `suite-NAME`."""
    start_files: list[Path] | None
    """The files that provide initial weights, instead of the model's."""
    rules: dict[str, str]
    num_batches: int
    epochs: int
    cooldown_steps: int
    round_seconds: float
    grace_seconds: float
    checkpoint_interval: int
    outer_learning_rate: float
    outer_momentum: float


@dataclass(frozen=True, kw_only=True)
class PoolConfig:
    """Where the workers run, and the files that they need."""

    address: str | None
    """The head of the user's Ray cluster, or None to start a local one."""
    workers: int | None
    backend: str
    threads: int
    """The thread count that local workers share."""
    input_directory: Path
    input_names: list[str]
    """The workers' input files, as ROLE/FILE under `input_directory`."""


TOKEN_PATH_VARIABLE = "RAY_AUTH_TOKEN_PATH"
_TLS_VARIABLES = ("RAY_USE_TLS", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")


def get_access_variables() -> dict[str, str]:
    """Return the token and TLS variables of this process. Their values are paths, and contain no secret."""
    variables = {name: os.environ[name] for name in _TLS_VARIABLES if name in os.environ}
    if token_path := os.environ.get(TOKEN_PATH_VARIABLE):
        variables |= {"RAY_AUTH_MODE": "token", TOKEN_PATH_VARIABLE: os.path.realpath(token_path)}
    return variables
