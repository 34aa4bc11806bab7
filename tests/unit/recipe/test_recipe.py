import pytest

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.recipe.model import BUNDLED_RELEASES, RecipeFile
from tests.support.cli import run_samebits

TEXT = (BUNDLED_RELEASES / "smollm2" / "recipe.toml").read_text()
EXPECTED_RECIPE = RecipeFile.load("smollm2").recipe


def load_recipe(tmp_path, content):
    (path := tmp_path / "mine.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return RecipeFile.load(path).recipe


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("chunks = 8", "chunk = 8", ["steps.imatrix", "'chunk'", "did you mean 'chunks'"]),
        ("llama_cpp =", "llama-cpp =", ["'llama-cpp'", "did you mean 'llama_cpp'"]),
        ("[gates.q8_0]", "[gate.q8_0]", ["'gate'", "did you mean 'gates'"]),
        ("revision =", "revison =", ["inputs.model", "did you mean 'revision'"]),
        ('{ names = ["*"]', '{ name = ["*"]', ["steps.iq4_nl.tensor_types.1", "did you mean 'names'"]),
        ('kind = "quantize"', 'kind = "quantise"', ["steps.q8_0", "did you mean 'quantize'"]),
        ('kind = "quantize"', 'knid = "quantize"', ["steps.q8_0", "'knid'", "'kind'"]),
        ('type = "Q4_K_M"', 'type = "Q4_KM"', ["steps.q4_k_m.type", "did you mean 'Q4_K_M'"]),
        ('model = "q8_0"', 'model = "q8"', ["steps.imatrix", "did you mean 'q8_0'"]),
        ('llama_cpp = "b10355"', 'llama_cpp = "master"', ["llama_cpp", "'master'", "b10353"]),
        ("chunks = 8", "chunks = 0", ["steps.imatrix.chunks", "greater than 0"]),
        ("chunks = 8", "chunks = ", ["not valid TOML", "line"]),
        ('model = "bf16"', 'model = "iq4_nl"', ["cycle", "imatrix"]),
        ('name = "smollm2"', 'name = "../mine"', ["name: '../mine'"]),
        ("[steps.text]", "[steps.model]", ["'model' names both"]),
        ('"4f97533a', '"4f9', ["README.md", "64 hexadecimal digits"]),
        ('revision = "12fd25f77366fa6b3b4b768ec3050bf629380bac"', 'revision = "main"', ["40 hexadecimal"]),
        ('"merges.txt"', '"../merges.txt"', ["inputs.model", "../merges.txt"]),
        ('"merges.txt"', '"tokenization.py"', ["steps.bf16", "tokenization.py"]),
        ('"model.safetensors"', '"pytorch_model.bin"', ["steps.bf16", "pytorch_model.bin"]),
        ('"evidence/imatrix.gguf"', '"/etc/imatrix.gguf"', ["steps.imatrix.publish", "/etc/imatrix.gguf"]),
        ('publish = "evidence/imatrix.gguf"', "", ["imatrix needs `publish`"]),
        ("text/held-out.txt", "text/calibration.txt", ["steps.score-iq4_nl", "is not held out"]),
        ('"text/calibration.txt"', '"wikipedia"', ["steps.score-iq4_nl", "is not held out"]),
        ("positions = 512", "positions = 5", ["steps.reference.num_positions", "500"]),
        ('reference = "reference"', 'reference = "bf16"', ["of kind 'logits'"]),
        ('evidence = "score-q8_0"', 'evidence = "score-q8"', ["gates.q8_0", "did you mean 'score-q8_0'"]),
        ("mean_kld <= 0.05", "mean_kl <= 0.05", ["gates.q8_0", "did you mean 'mean_kld'"]),
        (">= 97%", ">= 97", ["gates.q8_0", "%"]),
        ("mean_kld <= 0.05", "__import__('os')", ["gates.q8_0"]),
    ],
)
def test_error_names_location_and_cause(tmp_path, old, new, words):
    assert old in TEXT
    with pytest.raises(SamebitsError) as raised:
        load_recipe(tmp_path, TEXT.replace(old, new, 1))
    assert [word for word in ["mine.toml", *words] if word not in str(raised.value)] == []


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        "\n\n" + TEXT.rstrip(),
        TEXT.replace("chunks = 8", 'chunks = "8"'),
        TEXT.replace('"Q4_K_M"', '"q4_k_m"').replace('"IQ3_S"', '"iq3_s"').replace('"quantize"', '"Quantize"'),
        TEXT.replace("4f97533ad95b1b2fea", "4F97533AD95B1B2FEA"),
    ],
    ids=["crlf", "byte-order mark", "blank lines", "number as text", "letter case", "upper-case digest"],
)
def test_accepts_equivalent_spellings(tmp_path, content):
    assert load_recipe(tmp_path, content) == EXPECTED_RECIPE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        (b"", "name: Field required"),
        (b"a = " + b"[" * 5000, "nested"),
        (b"#" * 5_000_000, "limit"),
    ],
    ids=["utf-16", "empty", "deep", "huge"],
)
def test_rejects_file_that_is_not_a_recipe(tmp_path, content, cause):
    (path := tmp_path / "recipe.toml").write_bytes(content)
    outcome = run_samebits("reproduce", path, "--plan")
    assert (outcome.exit_code, str(path) in outcome.stderr, cause in outcome.stderr) == (2, True, True)


def test_suggests_bundled_release_name():
    assert "did you mean 'smollm2'" in run_samebits("reproduce", "smolm2").stderr


def test_sorts_steps_by_dependency(recipe_of):
    recipe = recipe_of(
        last={"does": "copy", "source": "middle"}, first={"does": "random"}, middle={"does": "copy", "source": "first"}
    )
    assert RecipeFile.load(recipe).recipe.sort_steps() == ["first", "middle", "last"]


def test_unlisted_llama_cpp_commit_requires_option(tmp_path):
    pin = f"{'1' * 40}:sha256-{'A' * 43}="
    (path := tmp_path / "recipe.toml").write_text(TEXT.replace("b10355", pin))
    outcome = run_samebits("reproduce", path, "--plan")
    assert (outcome.exit_code, "pass it with --llama-cpp" in outcome.stderr) == (2, True)
    assert run_samebits("reproduce", path, "--plan", "--llama-cpp", pin).exit_code == 0
