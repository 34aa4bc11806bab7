"""A recipe that trains a tiny model with a cluster step, on seeded random sentences."""

import hashlib
import random
import shutil
from pathlib import Path
from typing import Any

import tomlkit

_TOKENIZER = Path(__file__).parents[1] / "fixtures" / "tiny-muse" / "tokenizer"
_PHRASES = [
    "a stranger|the publisher|one worker|each machine|the coordinator",
    "checks|rebuilds|merges|follows|keeps|signs",
    "every tensor|the ledger|two deltas|a checkpoint|the same bits|its recipe",
    "from seeds|in minutes|without a clock|at the deadline|on any processor",
]


def _build_input_table(directory: Path) -> dict[str, Any]:
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(directory.iterdir())}
    return {"path": directory.name, "public": True, "files": files}


def write_recipe(
    directory: Path,
    *,
    sequence_length: int = 32,
    hidden_size: int = 32,
    num_hidden_layers: int = 1,
    steps: Any = None,
    text: str = "",
    **cluster_keys: Any,
) -> Path:
    """Write the recipe. `cluster_keys` overrides keys of the cluster step, and `steps` adds further steps."""
    cluster_keys = {"num_batches": 400, "batch_size": 4, "epochs": 2, "learning_rate": 0.004} | cluster_keys
    batch_count = cluster_keys["num_batches"]
    sequence_count = batch_count * cluster_keys["batch_size"] // cluster_keys["epochs"] + 1
    shutil.copytree(_TOKENIZER, directory / "tokenizer", dirs_exist_ok=True)
    (directory / "text").mkdir(exist_ok=True)
    rng = random.Random(1)

    def generate_sentence() -> str:
        """Return a sentence. The random numbers prevent overlap with the held-out text."""
        return (
            " ".join(f"{rng.choice(alternatives.split('|'))} {rng.randrange(1000)}" for alternatives in _PHRASES) + "."
        )

    lines = (
        f"{generate_sentence()} {generate_sentence()} {generate_sentence()}\n"
        for _ in range(100 + sequence_count * sequence_length // 100)
    )
    (directory / "text" / "documents.txt").write_text(text or "".join(lines), encoding="utf-8")
    corpus = {"kind": "corpus", "documents": "text", "format": "plain", "tokenizer": "tokenizer", "seed": 1}
    corpus |= {"sequence_length": sequence_length, "contamination_ngram_size": sequence_length - 1}
    corpus |= {"held_out_sequences": 64, "dev_sequences": 8, "train_sequences": sequence_count}
    blank = {"kind": "initialise", "architecture": "llama", "tokenizer": "tokenizer", "seed": 2}
    blank |= {"num_hidden_layers": num_hidden_layers, "hidden_size": hidden_size, "intermediate_size": 2 * hidden_size}
    blank |= {"num_attention_heads": hidden_size // 16, "num_key_value_heads": 1, "head_dim": 16}
    blank |= {"max_position_embeddings": sequence_length}
    cluster = {"kind": "cluster", "model": "blank", "corpus": "corpus", "seed": 3, "publish": "rounds"}
    cluster |= {"warmup_steps": batch_count // 20, "cooldown_steps": batch_count // 3} | cluster_keys
    recipe = {
        "format": "samebits-recipe/2",
        "name": "drill",
        "llama_cpp": "b10355",
        "inputs": {name: _build_input_table(directory / name) for name in ("tokenizer", "text")},
        "steps": {"corpus": corpus, "blank": blank, "rounds": cluster} | (steps or {}),
    }
    (directory / "recipe.toml").write_text(tomlkit.dumps(recipe))
    return directory / "recipe.toml"
