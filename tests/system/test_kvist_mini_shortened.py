"""Every step of kvist-mini, with models that are too small and undertrained to pass its gates."""

import json
import tomllib

import pytest
import tomlkit

import tests.support.pinned_torch  # noqa: F401 - isort: skip

import torch
import transformers

from samebits._pinned.runtime.cache import Cache
from samebits._reproduce.engine.store import Store
from samebits._reproduce.recipe.model import BUNDLED_RELEASES
from samebits._reproduce.training.post_training.examples import read_training_examples
from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.inference.chat_formats import get_chat_format
from samebits._verify.inference.chat_formats.messages import to_openai_chat
from samebits._verify.inference.server import TOOL_REQUIREMENTS, serve_model
from tests.conftest import make_cache
from tests.support.chat import create_server_client
from tests.support.cli import run_samebits
from tests.support.models import compute_sha256
from tests.support.muse import parse_conversation
from tests.support.training import load_model

# Identical on every machine.
TREATED_SHA256 = "b7de34795522f8fe46022d776ee05e4d9f05dc77dc6bf6e3eacfa37368b50a3e"
MUSE, ENVIRONMENT = get_chat_format("muse"), Environment(seed=7, cities=12, largest_number=24)
USER_EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day."}]}
SEGMENT = {"lr_decay_steps": 14, "warmup_steps": 2, "epochs": 2, "example_batch_size": 6}
TRANSCRIPTS_OVERRIDES = {"num_prompts": 12, "num_tasks": 4, "max_tokens": 40}


def format_checkpoint_reference(step, number):
    return f"{step}/checkpoint-{number:05}.safetensors"


STEP_OVERRIDES = {
    "examples": {"num_tasks": 200},
    "policy-examples": {"num_tasks": 40, "own": "own"},
    "prose": {"num_documents": 400},
    "corpus": {"train_sequences": 80, "dev_sequences": 2, "held_out_sequences": 10},
    "parent-start": {"hidden_size": 64, "intermediate_size": 288, "num_attention_heads": 4, "head_dim": 16},
    "parent-training": {"max_steps": 40, "learning_rate": 8e-3, "warmup_steps": 4, "example_batch_size": 4},
    "parent": {"checkpoint": format_checkpoint_reference("parent-training", 40)},
    "teacher-tokenizer": {"phrase_merges": 1000},
    "teacher-training": {"max_steps": 20, "learning_rate": 8e-3, "warmup_steps": 4, "example_batch_size": 4},
    "teacher": {"checkpoint": format_checkpoint_reference("teacher-training", 20)},
    "activations": {"num_sequences": 4},
    "pruned": {"hidden_size": 32, "num_attention_heads": 2},
    "targets": {"num_sequences": 24},
    "general": {"max_steps": 6, "checkpoint_steps": [3], "warmup_steps": 2},
    "halfway": {"checkpoint": format_checkpoint_reference("general", 3)},
    "control": {"checkpoint": format_checkpoint_reference("general", 6)},
    "segment-1": SEGMENT
    | {
        "resume": format_checkpoint_reference("general", 6),
        "max_steps": 6,
        "checkpoint_steps": [4],
        "eval_interval": 2,
    },
    "segment-2": SEGMENT | {"resume": format_checkpoint_reference("segment-1", 4), "first_step": 5, "max_steps": 8},
    "rollouts": {
        "checkpoint": format_checkpoint_reference("segment-2", 8),
        "num_tasks": 40,
        "temperature": 0.3,
        "states": [{"count": 8, "span": "reasoning", "max_tokens": 24}, {"count": 16, "max_tokens": 24}],
    },
    "segment-3": SEGMENT
    | {
        "resume": format_checkpoint_reference("segment-2", 8),
        "first_step": 9,
        "max_steps": 14,
        "checkpoint_steps": [11],
    },
    "imatrix": {"chunks": 4},
    **dict.fromkeys(["reference-arm", "control-arm", "treated-arm"], TRANSCRIPTS_OVERRIDES),
    "questions": {"num_prompts": 4},
}


def write_recipe(directory, user_example=USER_EXAMPLE, **changes):
    recipe = tomllib.loads((BUNDLED_RELEASES / "kvist-mini" / "recipe.toml").read_text())
    steps = recipe["steps"]
    for name, overrides in STEP_OVERRIDES.items():
        steps[name] |= overrides
    # Without general steps the dev loss rises, so the run stops early and an earlier checkpoint is selected.
    forgetting = {
        "general_steps_per_policy_step": 0,
        "learning_rate": 0.01,
        "eval_interval": 1,
        "checkpoint_interval": 1,
        "epochs": 9,
    }
    steps["forgetting"] = steps["segment-1"] | forgetting | {"max_steps": 40, "lr_decay_steps": 40, "publish": "lost"}
    steps["salvaged"] = steps["chosen"] | {"checkpoints": "forgetting", "publish": "salvaged.safetensors"}
    untrained = {"model": "parent-start", "temperature": 0, "publish": "loops"}
    steps["loops"] = {key: value for key, value in steps["rollouts"].items() if key != "checkpoint"} | untrained
    for name, change in changes.items():
        steps[name.replace("_", "-")] |= change
    (directory / "own.jsonl").write_text(json.dumps(user_example))
    digests = {"own.jsonl": compute_sha256(directory / "own.jsonl")}
    recipe["inputs"] = {"own": {"path": ".", "public": True, "files": digests}}
    (directory / "recipe.toml").write_text(tomlkit.dumps(recipe))
    return directory / "recipe.toml"


class BuiltRelease:
    def __init__(self, directory, cache):
        self.output_directory, self.cache, self._directory = directory / "out", cache, directory
        outcome = self.run_command("reproduce", write_recipe(directory), "--out", self.output_directory)
        assert outcome.exit_code == 3, outcome.stderr
        self.manifest = json.loads((self.output_directory / "manifest.json").read_text())

    def run_command(self, *arguments):
        return run_samebits(*arguments, "--json", env={"SAMEBITS_CACHE": self.cache})

    def get_facts(self, step):
        return self.manifest["steps"][step]["facts"]

    def link_outputs(self, step):
        if not (directory := self._directory / step).exists():
            directory.mkdir()
            for name, digest in self.manifest["steps"][step]["outputs"].items():
                (directory / name).symlink_to(Store(Cache(self.cache)).get_path(digest))
        return directory

    def read_examples(self, step):
        return read_training_examples(self.link_outputs(step), self.link_outputs("parent"))

    def load_tokenizer(self, step):
        return transformers.AutoTokenizer.from_pretrained(self.link_outputs(step))

    def compute_probabilities(self, step, tokens):
        with torch.no_grad():
            return load_model(self.link_outputs(step))(torch.tensor([tokens])).logits[0].softmax(-1)


@pytest.fixture(scope="module")
def release(tmp_path_factory, session_scratch):
    return BuiltRelease(tmp_path_factory.mktemp("shortened"), make_cache(session_scratch / "shortened"))


def test_reproduces_committed_weights_and_verifies(release):
    assert compute_sha256(release.output_directory / "Kvist-Mini" / "model.safetensors") == TREATED_SHA256
    assert release.run_command("verify", release.output_directory / "manifest.json").exit_code == 0
    assert release.manifest["gates"]["E3"]["verdict"].lower() == "fail"
    assert (release.output_directory / "Kvist-Mini-Q5_0-mix.gguf").exists()


def test_replays_part_of_on_policy_segment(release):
    outcome = release.run_command("replay", release.output_directory, "--step", "segment-3", "--steps", "12:14")
    assert outcome.exit_code == 0, outcome.stderr


def test_ledger_header_has_rule_digests(release):
    header = json.loads((release.output_directory / "training/segment-1/ledger.jsonl").read_text().partition("\n")[0])
    assert header["rules"].keys() >= {"E1", "E2", "E3", "E4", "E5"}


def test_llama_cpp_and_transformers_agree_on_tokenizer_and_template(release, toolchain):
    tokenizer = release.load_tokenizer("tokenizer")
    conversations = [task.build_demonstration() for task in ENVIRONMENT.generate_held_out_tasks(20)]
    with (
        serve_model(
            toolchain.provide(TOOL_REQUIREMENTS),
            release.output_directory / "Kvist-Mini-BF16.gguf",
            context=256,
            threads=1,
        ) as server,
        create_server_client(server) as client,
    ):
        for text in [*map(MUSE.render, conversations), "Größe 1234567 🦙\n\n x"]:
            response = client.post("/tokenize", json={"content": text, "add_special": True}).json()
            assert response["tokens"] == tokenizer.encode(text)
    for conversation in conversations:
        chat = to_openai_chat(conversation)
        rendered = tokenizer.apply_chat_template(chat["messages"], chat["tools"], tokenize=False)
        assert rendered == MUSE.render(conversation)


def test_each_reply_is_one_example_with_normalized_targets(release):
    tokenizer, examples = release.load_tokenizer("parent"), release.read_examples("policy")
    assert tokenizer.decode([examples[-1].tokens[index] for index in examples[-1].label_indices]) == (
        " to=user<|message|>Good day.<|eot|>"
    )
    assert len(examples) == 1 + sum(len(task.calls) + 1 for task in ENVIRONMENT.generate_training_tasks(40))
    for example in [*examples, *release.read_examples("rollouts"), *release.read_examples("loops")]:
        assert torch.allclose(example.target.probabilities.sum(-1) + example.target.tail, torch.tensor(1.0))


def test_targets_use_policy_teacher_only_at_decisions(release):
    """The expected values come from unmodified transformers, with each model's own tokenizer."""
    parent_tokenizer, teacher_tokenizer = release.load_tokenizer("parent"), release.load_tokenizer("teacher")
    example = next(
        candidate for candidate in release.read_examples("policy") if candidate.kinds == ["weather", "turn:answer"]
    )
    branch_index, parent = example.label_indices[0], release.compute_probabilities("parent", example.tokens)
    prompt = teacher_tokenizer.encode(parent_tokenizer.decode(example.tokens[:branch_index]))
    assert prompt != example.tokens[:branch_index]
    teacher = release.compute_probabilities("teacher", prompt)[-1]
    tools = parse_conversation(parent_tokenizer.decode(example.tokens)).tools
    headers = [f" to={name}" for name in ("user", *(tool.name for tool in tools))]
    teacher_probs = {
        parent_tokenizer.encode(header)[0]: float(teacher[teacher_tokenizer.encode(header)[0]]) for header in headers
    }
    for token, mass in teacher_probs.items():
        expected = mass + (1 - sum(teacher_probs.values())) * float(parent[branch_index - 1, token])
        assert example.get_target(branch_index).probabilities[token] == pytest.approx(expected, rel=1e-3)
    for token, actual in example.get_target(branch_index + 2).probabilities.items():
        assert actual == pytest.approx(float(parent[branch_index + 1, token]), rel=1e-3)


def test_antirepeat_example_has_zero_probability_on_repeated_token(release):
    antirepeat_examples = [example for example in release.read_examples("loops") if len(example.label_indices) == 1]
    assert len(antirepeat_examples) == release.get_facts("loops")["treatments"]["antirepeat"] > 0
    assert all(
        example.get_target(example.label_indices[0]).probabilities.get(example.tokens[-1], 0) == 0
        for example in antirepeat_examples
    )


def test_early_stopped_run_selects_latest_checkpoint_within_max_kld(release):
    run, choice = release.get_facts("forgetting"), release.get_facts("salvaged")
    assert run["stopped_early"] and choice["step"] < run["steps"] < 40
    assert choice["cap"] == 1.1 * release.manifest["gates"]["K3"]["metrics"]["mean_kld"]
    is_within_limit = {int(step): kld <= choice["cap"] for step, kld in choice["mean_kld"].items()}
    assert is_within_limit == {step: step == choice["step"] for step in range(choice["step"], run["steps"] + 1)}
    assert compute_sha256(release.output_directory / "salvaged.safetensors") == compute_sha256(
        release.output_directory / format_checkpoint_reference("lost", choice["step"])
    )


def test_selection_metric_equals_gate_metric(release):
    choice = release.get_facts("chosen")
    assert choice["mean_kld"][str(choice["step"])] == release.manifest["gates"]["E4"]["metrics"]["mean_kld"]


def test_rejects_held_out_task_in_user_examples(tmp_path):
    task = ENVIRONMENT.generate_held_out_tasks(9)[8]
    outcome = run_samebits(
        "reproduce", write_recipe(tmp_path, to_openai_chat(task.build_demonstration())), "--out", tmp_path / "out"
    )
    assert outcome.exit_code == 2
    assert "own.jsonl, line 1" in outcome.stderr and task.id in outcome.stderr


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"segment_2": {"resume": format_checkpoint_reference("segment-1", 5)}},
            "segment-1/checkpoint-00005.safetensors",
        ),
        ({"segment_2": {"early_stopping": True}}, "`eval_interval`"),
        ({"segment_2": {"policy": "targets"}}, "'targets'"),
        ({"policy_examples": {"num_held_out_tasks": 5}}, "`num_held_out_tasks`"),
        ({"chosen": {"checkpoints": "parent-training"}}, "`checkpoints`"),
        ({"chosen": {"baseline": "targets"}}, "`baseline`"),
        ({"rollouts": {"arithmetic": "native"}}, "steps.rollouts.arithmetic"),
    ],
)
def test_rejects_invalid_recipe_at_planning(tmp_path, changes, cause):
    outcome = run_samebits("reproduce", write_recipe(tmp_path, **changes), "--plan")
    assert outcome.exit_code == 2
    assert cause in " ".join(outcome.stderr.split())
