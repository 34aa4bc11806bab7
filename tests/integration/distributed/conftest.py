import pytest

from tests.support.rounds import make_inputs


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    """A cluster step with 30 batches and a checkpoint every second round, and its inputs."""
    return make_inputs(tmp_path_factory.mktemp("small"), num_batches=30, batch_size=1, checkpoint_interval=2)
