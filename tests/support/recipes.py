"""A tiny recipe that runs every step after conversion with the real llama.cpp, in seconds."""

from samebits._pinned.toolchain.pins import load_pins
from tests.support.models import compute_sha256, write_llama, write_text

TINY_RECIPE = """\
format = "samebits-recipe/2"
name = "tiny"
llama_cpp = "{pin}"

[inputs.model]
path = "."
files = {{ "source.gguf" = "{model}" }}

[inputs.corpus]
path = "."
public = true
files = {{ "corpus.txt" = "{corpus}" }}

[steps.text]
kind = "text"
corpus = "corpus"
seed = 1
held_out_characters = 600
calibration_characters = 2000

[steps.bf16]
kind = "quantize"
model = "model"
type = "BF16"
publish = "tiny-{{type}}.gguf"

[steps.q8_0]
kind = "quantize"
model = "bf16"
type = "Q8_0"
publish = "tiny-{{type}}.gguf"

[steps.imatrix]
kind = "imatrix"
model = "q8_0"
text = "text/calibration.txt"
context_length = 128
chunks = 4
publish = "evidence/imatrix.gguf"

[steps.mix]
kind = "quantize"
model = "bf16"
imatrix = "imatrix"
type = "IQ4_NL"
tensor_types = [
    {{ names = ["ffn_down", "attn_output"], type = "IQ3_S" }},
    {{ names = ["*"], type = "IQ4_NL" }},
]
publish = "tiny-{{type}}.gguf"

[steps.reference]
kind = "logits"
model = "bf16"
text = "text/held-out.txt"
num_positions = 512

[steps.score-q8_0]
kind = "fidelity"
model = "q8_0"
reference = "reference"
publish = "evidence/q8_0.json"

[steps.score-mix]
kind = "fidelity"
model = "mix"
reference = "reference"
publish = "evidence/mix.json"

[gates.q8_0]
evidence = "score-q8_0"
rule = "mean_kld <= 0.05 and margin_q >= 97%"

[gates.mix]
evidence = "score-mix"
rule = "mean_kld <= 0.001"
"""


def write_tiny_recipe(directory):
    """Write the recipe and its inputs. Gate q8_0 passes and gate mix fails."""
    directory.mkdir(parents=True, exist_ok=True)
    model, corpus = write_llama(directory / "source.gguf"), write_text(directory / "corpus.txt")
    recipe = directory / "recipe.toml"
    recipe.write_text(
        TINY_RECIPE.format(
            pin=load_pins().default_llama_cpp, model=compute_sha256(model), corpus=compute_sha256(corpus)
        )
    )
    return recipe


def replace_in_file(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))
