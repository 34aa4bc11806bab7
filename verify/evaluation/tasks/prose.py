"""Generate a plain-text corpus, without turns or tool calls, from the environment's vocabulary."""

from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.evaluation.tasks.rng import Sha256Rng
from samebits._verify.evaluation.tasks.tools import CITIES, DAYS

_FIRST_SENTENCES = (
    "This is a note on {a}, which lies {n} hours from {b}.",
    "A letter came from {a} after {n} days, by way of {b}.",
    "The road out of {a} runs for {n} miles toward {b}.",
)
_SENTENCES = (
    "The market of {a} opens on {day}.",
    "Few people in {a} have been to {b}.",
    "Ships leave {b} with {thing} for {a}.",
    "All agree that {n} is a long way.",
    "The {thing} of {a} is sold at {m} a sack.",
    "On {day} the {thing} ran out.",
    "Some say {m}, but the books say {n}.",
    "It rained in {b} until {day}.",
)
_GOODS = ("salt", "wool", "rice", "tea", "coal", "corn")


def generate_document(environment: Environment, seed: int, index: int) -> str:
    """Return document `index`. Its values recur across sentences, so attention to the context lowers the loss."""
    rng = Sha256Rng(seed, "prose", index)
    a, b = rng.sample(CITIES[: environment.cities], 2)
    n, m = (rng.draw_between(1, environment.largest_number) for _ in range(2))
    sentences = [rng.choose(_FIRST_SENTENCES), *rng.sample(_SENTENCES, rng.draw_between(4, 7))]
    return " ".join(sentences).format(a=a, b=b, n=n, m=m, day=rng.choose(DAYS), thing=rng.choose(_GOODS))
