from samebits._verify.evaluation.fidelity import evaluator
from tests.support.models import write_gguf


def test_groups_models_by_threads_and_memory(tmp_path, monkeypatch):
    a, b, c = (write_gguf(tmp_path / f"{name}.gguf", {}, {}) for name in "abc")
    assert evaluator.group_models([a, b, c], 2) == [[a, b], [c]]
    monkeypatch.setattr(evaluator, "_MAX_CONCURRENT_MODEL_BYTES", 2 * a.stat().st_size - 1)
    assert evaluator.group_models([a, b, c], 2) == [[a], [b], [c]]
