"""The codes of the checks of gates, of `score` and of `bakeoff`."""

from samebits._verify.core.checks import CheckCode


class GateCode(CheckCode):
    """Checks of a gate against its evidence. The subject is `gate NAME`."""

    EVIDENCE = "gate.evidence"
    """The evidence is a listed file, and is valid evidence of its kind."""
    MEASURE = "gate.measure"
    """The evidence has the gate's `measure`."""
    METRIC = "gate.metric"
    """The metric `target` follows from the evidence. Without a target, no metric could be recomputed."""
    SAMPLES = "gate.samples"
    """The sample sizes follow from the evidence."""
    VERDICT = "gate.verdict"
    """The verdict follows from the rule and the metrics."""
    MODEL_DIGEST = "gate.model_digest"
    """The evidence has the sha256 of the published file `target`."""
    SELF_REFERENCE = "gate.self_reference"
    """A note that the measured file is its own reference."""
    STEP_INPUT = "gate.step_input"
    """The evidence is of the files that its step read as input `target`."""
    STEP_PARAMETERS = "gate.step_parameters"
    """The evidence has the settings of the step that produced it. The target is a key or an arm, if any."""
    STEP_FACT = "gate.step_fact"
    """The fact `target` of the step follows from the evidence."""
    REGRADED_ANSWERS = "gate.regraded_answers"
    """Regrading a bakeoff's answers gives its record. A difference has the code of the violated audit rule."""
    SUITE_FILE = "gate.suite_file"
    """A bakeoff's questions are those of the suite file `target`."""
    REGISTERED_RULE = "gate.registered_rule"
    """The rule and its measurement are those that the ledger of step `target` registered before training."""
    REMEASUREMENT = "gate.remeasurement"
    """`--deep` can repeat the measurement with the same inputs, for the arm `target` if there is one."""
    REMEASURED_METRIC = "gate.remeasured_metric"
    """`--deep` measures the recorded value of the metric `target`, or of all metrics."""
    REMEASURED_OUTPUT = "gate.remeasured_output"
    """`--deep` gets the recorded scores, answers or transcripts, for the arm `target` if there is one."""


class ScoreCode(CheckCode):
    """Checks of the `score` command. The subject is a model."""

    POSITIONS = "score.positions"
    """The requested number of positions was scored."""
    METRIC = "score.metric"
    """A note with the value of the metric `target`."""


class BakeoffCode(CheckCode):
    """Checks of the `bakeoff` command."""

    QUESTION = "bakeoff.question"
    """The model passed the question or context length `target` of the suite that is the subject."""
    THINKING_CONTROL = "bakeoff.thinking_control"
    """The server applied `--thinking` or `--reasoning-effort`."""
    TOKEN_BUDGET = "bakeoff.token_budget"
    """A note that some answers were truncated by the token budget."""
    CONTEXT_LIMIT = "bakeoff.context_limit"
    """A note that the server does not report its context length."""
    LONGEST_PROMPT = "bakeoff.longest_prompt"
    """A note with the token count of the longest context prompt that passed."""
    VOICE_LATENCY = "bakeoff.voice_latency"
    """A note with the sum of the latencies in `--voice-ms`."""
