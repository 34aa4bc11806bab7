import platform
import time

import pytest

from samebits._reproduce.vary.variations import VARIATIONS
from tests.support.cli import run_samebits
from tests.support.prerequisites import require_program

FILES = {"notes": {"a.txt": b"a", "b.txt": b"b"}}
FAST_VARIATIONS = [name for name in VARIATIONS if name not in ("compiler", "emulated-cpu")]


def run_vary(recipe, *variations, options=()):
    return run_samebits(
        "vary", recipe, *(argument for name in variations for argument in ("--only", name)), *options, "--json"
    )


@pytest.fixture(autouse=True)
def required_programs():
    require_program("bwrap")
    require_program("faketime")


def test_quantization_is_invariant_under_fast_variations(released):
    outcome = run_vary(released.recipe, *FAST_VARIATIONS, options=["--step", "q8_0"])
    assert (outcome.exit_code, outcome.get_targets("ok")) == (
        0,
        {("step q8_0", "vary.variation", name) for name in FAST_VARIATIONS},
    )


@pytest.mark.slow
def test_all_steps_are_invariant_under_fast_variations(released):
    outcome = run_vary(released.recipe, *FAST_VARIATIONS)
    assert (outcome.exit_code, len(outcome.get_checks("ok"))) == (0, 8 * len(FAST_VARIATIONS))


def test_quantization_is_invariant_on_emulated_cpu(released):
    require_program(f"qemu-{platform.machine()}")
    outcome = run_vary(released.recipe, "emulated-cpu", options=["--step", "q8_0"])
    assert (outcome.exit_code, outcome.get_targets("ok")) == (0, {("step q8_0", "vary.variation", "emulated-cpu")})


@pytest.mark.slow
def test_inference_steps_are_emulated_only_on_request(released):
    message = run_vary(released.recipe, "emulated-cpu").get_checks("note")[0]["actual"]
    assert "imatrix, reference" in message
    outcome = run_vary(released.recipe, "emulated-cpu", options=["--step", "imatrix", "--step", "score-mix"])
    assert (outcome.exit_code, len(outcome.get_checks("ok"))) == (0, 2)


def test_reports_first_divergent_step_and_variation(recipe_of):
    recipe = recipe_of(
        FILES,
        sound={"does": "copy", "source": "notes/a.txt"},
        leaky={"does": "leak", "target": "time-zone", "source": "sound"},
        later={"does": "copy", "source": "leaky"},
    )
    outcome = run_vary(recipe, *FAST_VARIATIONS)
    assert (outcome.exit_code, outcome.get_targets()) == (1, {("step leaky", "vary.variation", "time-zone")})
    assert ("step leaky", "vary.first_divergence") in outcome.get_codes("note")


@pytest.mark.parametrize("variation", FAST_VARIATIONS)
def test_each_variation_reaches_step(recipe_of, variation):
    tomorrow = time.time() + 86_400
    recipe = recipe_of(FILES, leaky={"does": "leak", "target": f"{variation} {tomorrow}", "source": "notes"})
    assert run_vary(recipe, variation).get_targets() == {("step leaky", "vary.variation", variation)}


def test_nondeterministic_step_is_not_attributed_to_variation(recipe_of):
    assert run_vary(recipe_of(dice={"does": "random"}), "umask", "locale").get_targets() == {
        ("step dice", "vary.baseline", None)
    }


def test_unavailable_variation_is_unchecked(recipe_of):
    outcome = run_vary(
        recipe_of(FILES, copy={"does": "copy", "source": "notes/a.txt"}), "umask", "user", options=["--no-sandbox"]
    )
    assert (outcome.exit_code, outcome.get_targets("unchecked")) == (3, {("step copy", "vary.variation", "user")})


def test_unknown_variation_has_suggestion():
    assert "'time-zone'" in run_vary("smollm2", "timezone").stderr
