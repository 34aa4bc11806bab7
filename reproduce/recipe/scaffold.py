"""`init`: writes a pinned recipe for a model."""

import re
from collections.abc import Iterable
from pathlib import Path

import jinja2
import tomlkit

from samebits._pinned.common import progress
from samebits._pinned.common.atomic import write_atomically
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._pinned.common.validation import convert_validation_errors, parse_toml
from samebits._pinned.fetch.hub_address import HubAddress, is_hub_address
from samebits._pinned.runtime.cache import Cache
from samebits._pinned.toolchain.pins import load_pins
from samebits._pinned.toolchain.provider import Toolchain, ToolRequirements, select_pin
from samebits._reproduce.recipe.model import BUNDLED_RELEASES, Recipe, RecipeFile
from samebits._reproduce.recipe.model_traits import ModelTraits, read_model_traits
from samebits._reproduce.recipe.pinning import resolve_input
from samebits._reproduce.steps.quantize import QuantizeStep
from samebits._verify.evaluation.fidelity.evaluator import DEFAULT_CONTEXT_LENGTH
from samebits._verify.formats.file_kinds import require_directory
from samebits._verify.records.manifest import RECIPE_NAME

_TEMPLATE_PATH = Path(__file__).with_name("scaffold.toml.jinja")
_CALIBRATION_TOKEN_COUNT = 4096


def write_recipe(model: str, output_path: Path, llama_cpp: str | None, quants: Iterable[str] = ()) -> Path:
    """Write a recipe for `model` to the file or directory `output_path`, and return the recipe's path.

    `quants` are types to build in addition to the defaults.
    """
    output_path = output_path / RECIPE_NAME if output_path.is_dir() else output_path
    if output_path.exists():
        raise SamebitsError(f"{output_path} already exists; remove it, or pass another --output")
    llama_cpp, cache = select_pin(llama_cpp) or load_pins().default_llama_cpp, Cache.from_environment()
    load_pins().get_llama_pin(llama_cpp)
    with convert_validation_errors("--quant"):
        types = dict.fromkeys(QuantizeStep(kind="quantize", model="", type=type_name).type for type_name in quants)
    title = _derive_title(model)
    traits = read_model_traits(require_directory(model))
    _require_supported(model, traits, llama_cpp, cache)
    if not traits.is_causal_lm:
        progress.log_info(f"{model} is not a causal language model, so its recipe has no imatrix or gate.")
    if traits.towers:
        progress.log_info(
            f"{model} has {' and '.join(traits.towers)} tower weights, which its GGUF files will omit. "
            "The recipe states that with `text_only = true`."
        )

    context_length = min(DEFAULT_CONTEXT_LENGTH, traits.context_length or DEFAULT_CONTEXT_LENGTH)
    default_types = {traits.float_type, "Q8_0", "Q4_K_M", *["IQ4_NL"] * traits.is_causal_lm}
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["toml"] = lambda value: tomlkit.string(value).as_string()
    content = environment.from_string(_TEMPLATE_PATH.read_text(encoding="utf-8")).render(
        title=title,
        llama_cpp=llama_cpp,
        model=resolve_input("model", model, output_path, cache),
        wikipedia=RecipeFile.load(BUNDLED_RELEASES / "smollm2").recipe.inputs["wikipedia"],
        traits=traits,
        context_length=context_length,
        chunk_count=_CALIBRATION_TOKEN_COUNT // context_length,
        extra_types=[type_name for type_name in types if type_name not in default_types],
    )
    with convert_validation_errors(model):
        Recipe.model_validate(parse_toml(content.encode()))
    write_atomically(output_path, content.encode())
    return output_path


def _derive_title(model: str) -> str:
    if is_hub_address(model):
        address = HubAddress.parse(model)
        if address.path or address.repo_type != "model":
            raise SamebitsError(f"{model}: expected a model repository, as hf://OWNER/REPO[@REVISION]")
        name = address.repo.partition("/")[2]
    elif Path(model).exists():
        name = Path(model).resolve().name
    else:
        raise SamebitsError(f"{model}: no such directory; MODEL is a safetensors directory or hf://OWNER/REPO")
    return re.sub(r"[^A-Za-z0-9._+-]+", "-", name).strip("._+-") or "model"


def _require_supported(model: str, traits: ModelTraits, llama_cpp: str, cache: Cache) -> None:
    """Raise SamebitsError if llama.cpp's converter names none of the model's architectures."""
    try:
        source_directory = Toolchain(cache, llama_cpp).provide(ToolRequirements(source=True)).source
    except Unavailable as error:
        progress.log_info(f"Could not check whether llama.cpp {llama_cpp} supports this model: {error}")
        return
    assert source_directory
    paths = [source_directory / "convert_hf_to_gguf.py", *source_directory.glob("conversion/__init__.py")]
    converter_source = "".join(path.read_text(encoding="utf-8") for path in paths)
    if not any(f'"{name}"' in converter_source for name in traits.architectures):
        remote_code_note = ", and remote code (auto_map) is never run" * traits.has_remote_code
        raise SamebitsError(
            f"{model}: llama.cpp {llama_cpp} does not support the architecture {traits.architectures[0]}"
            f"{remote_code_note}; --llama-cpp selects another pin"
        )
