import pytest

from tests.support.in_process import run_step

CORPUS = {"seed": 1, "sequence_length": 72, "held_out_sequences": 2, "dev_sequences": 1, "train_sequences": 24}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.training import write_model

    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, llama):
    from tests.support.training import write_documents

    directory = tmp_path_factory.mktemp("corpus")
    return run_step(
        directory, "corpus", documents=write_documents(directory / "documents.txt"), tokenizer=llama, **CORPUS
    )
