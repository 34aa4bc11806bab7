"""Run, prune and train safetensors models. `config` is importable without torch."""
