"""Creates the files that a page's commands use: tiny real ones, in the working directory."""

import os
import shutil
from pathlib import Path

import tomlkit
from huggingface_hub import hf_hub_download

from samebits._pinned.fetch.downloads import download_to_cache
from samebits._pinned.runtime.cache import Cache
from tests.conftest import USER_CACHE_ROOT
from tests.docs.pages import list_code_blocks
from tests.drill.recipe import write_recipe
from tests.support import chat, quants, records
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import ROOT, run_samebits
from tests.support.models import write_llama, write_text
from tests.support.prerequisites import require_program, require_published_record


def write_common_files(release, hub):
    """Copy one release: its recipe to my-release, and its files to dist and to the Hub."""
    shutil.copytree(release.recipe.parent, "my-release")
    for directory in ("dist", "../uploaded"):
        shutil.copytree(release.output_directory, directory)
        # The tiny release's BF16 is quantized from this file, not converted.
        shutil.copy("my-release/source.gguf", directory)
    for repo in ("OWNER/REPO", "OWNER/MODEL"):
        hub.publish(repo, Path("../uploaded").resolve())


def _write_models(*quant_types, directory=Path()):
    directory.mkdir(exist_ok=True)
    source = write_llama(directory / "model-BF16.gguf", layers=1)
    for quant_type in quant_types:
        quants.quantize_model(source, directory / f"model-{quant_type}.gguf", quant_type)
    return source


def prepare_readme(hub, stack):
    result = run_samebits("reproduce", env={"SAMEBITS_CACHE": USER_CACHE_ROOT})
    assert result.exit_code == 0, result.stderr
    Path("pinned").symlink_to(ROOT / "pinned")


def prepare_release(hub, stack):
    shutil.rmtree("dist")
    shutil.rmtree("my-release/evidence")
    Path("my-release/manifest.json").unlink()
    write_text(Path("my-release/calibration.txt"), seed=1)


def prepare_tutorial(hub, stack):
    hub.publish("HuggingFaceTB/SmolLM2-135M-Instruct", write_checkpoint(Path("../model").resolve()))


def prepare_verify(hub, stack):
    _write_models(directory=Path("models"))
    shutil.copy("dist/manifest.json", ".")
    shutil.copy("dist/tiny-Q8_0.gguf", "dist/model-Q8_0.gguf")
    cache_directory = Path("../home/.cache/huggingface/hub").resolve()
    for name in hub.revisions["OWNER/REPO", "main"][1]:
        hf_hub_download("OWNER/REPO", name, cache_dir=cache_directory)
    snapshots = cache_directory / "models--OWNER--REPO/snapshots"
    next(snapshots.iterdir()).rename(snapshots / "COMMIT")


def prepare_derives(hub, stack):
    source = _write_models("Q8_0", "Q4_K_M")
    imatrix = quants.convert_to_dat(Path(shutil.copy("dist/evidence/imatrix.gguf", ".")), source)
    quants.quantize_model(source, Path("model-IQ4_XS.gguf"), "IQ4_XS", "--imatrix", imatrix)
    hub.publish("OWNER/REPO", {path.name: path.absolute() for path in Path().glob("model-*")})


def prepare_diff(hub, stack):
    for name, adjective in {"mine.gguf": "helpful", "theirs.gguf": "harmful"}.items():
        template = f"You are a {adjective} AI assistant\n{{{{ messages }}}}"
        quants.write_source(Path(name), quants.generate_weights(), template=template)


def prepare_sign(hub, stack):
    require_program("openssl")
    shutil.rmtree("dist")
    shutil.copytree("my-release", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("manifest.json"))


def prepare_ci(hub, stack):
    Path("my-release").rename("release")


def prepare_train(hub, stack):
    recipe_path = write_recipe(directory := Path("trained"))
    # Put the inputs in the cache, as a download would.
    for path in directory.glob("*/*"):
        download_to_cache(
            Cache.from_environment(), path.name, lambda scratch, path=path: Path(shutil.copy(path, scratch))
        )
    recipe = tomlkit.parse(recipe_path.read_text()).unwrap()
    del recipe["steps"]["rounds"]
    step = {"kind": "train", "model": "blank", "corpus": "corpus", "seed": 1, "publish": "training"}
    recipe["steps"]["train"] = step | {
        "learning_rate": 0.004,
        "max_steps": 44,
        "batch_size": 1,
        "checkpoint_steps": [40],
    }
    recipe_path.write_text(tomlkit.dumps(recipe | {"name": directory.name}))
    assert run_samebits("reproduce", recipe_path).exit_code == 3
    shutil.copytree("out" / directory, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))


def prepare_cluster(hub, stack):
    shutil.rmtree("dist")
    frozen_directory = ROOT / "tests/compatibility/0.4.0/cluster"
    assert run_samebits("reproduce", frozen_directory, "--out", "dist").exit_code == 0
    for name in ("text", "tokenizer"):
        shutil.copytree(frozen_directory / name, Path("dist", name))


def prepare_bakeoff(hub, stack):
    def answer_request(request):
        prompt = request["messages"][-1]["content"]
        if "loaves" in prompt:
            return [*chat.make_call_events("order", '{"count": 2}'), *chat.make_finish_events("tool_calls")]
        return chat.make_text_events("At nine.") if "we open" in prompt else chat.answer_correctly(request)

    os.environ["CHAT_SERVER"] = stack.enter_context(chat.serve_chat(answer_request)).url.removeprefix("http://")
    Path("shop.toml").write_text(list_code_blocks("docs/how-to/bakeoff.md", "toml")[0])


def prepare_audit(hub, stack):
    Path("train.log").write_text(records.make_cluster_log())
    shutil.copy(require_published_record("kvist-14b-manifest.json"), ".")


def prepare_gates(hub, stack):
    _write_models("Q8_0", "Q4_K_M")
    write_text(Path("held-out.txt"))


def prepare_steps(hub, stack):
    write_llama(Path("model.gguf"))
