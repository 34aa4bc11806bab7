"""Generate one arm: the greedy replies of a GGUF to the prompts, and to each task in a closed loop."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

from samebits._pinned.common.digests import compute_file_sha256
from samebits._pinned.toolchain.provider import Tools
from samebits._verify.evaluation.tool_use import transcripts
from samebits._verify.evaluation.tool_use.metrics import Episode, hash_prompts, measure_leading_reasoning
from samebits._verify.evaluation.tool_use.transcripts import Arm, Generation, TaskTranscript, ToolUseConfig
from samebits._verify.formats.reader import load_gguf_header
from samebits._verify.inference.chat_formats.conversation import ChatFormat, Conversation
from samebits._verify.inference.llama_cpp import LlamaCppRunner


def run_arm(model: Path, config: ToolUseConfig, tools: Tools, threads: int) -> Arm:
    """Generate the transcripts of `model` for the prompts and tasks that `config` specifies."""
    # Report an invalid GGUF before llama.cpp does.
    load_gguf_header(model)
    chat_format, (prompts, tasks) = config.chat_format, config.generate_cases()
    cache: dict[str, Generation] = {}

    def generate_replies(conversations: Iterable[Conversation]) -> list[Generation]:
        texts = list(map(chat_format.render_prompt, conversations))
        # Sorting makes the prompts that share a prefix adjacent.
        if uncached := sorted(set(texts) - cache.keys()):
            stop_tokens = chat_format.end_of_turn, chat_format.end_of_message
            generated = LlamaCppRunner(tools, threads).generate_tokens(model, uncached, config.cap, *stop_tokens)
            for text, tokens in zip(uncached, generated, strict=True):
                cache[text] = _build_generation(chat_format, tokens)
        return [cache[text] for text in texts]

    prompt_replies = generate_replies(prompt.conversation for prompt in prompts)
    episodes = {Episode(task, chat_format, config.calls): list[Generation]() for task in tasks}
    while active := [episode for episode in episodes if episode.solved is None]:
        for episode, reply in zip(active, generate_replies(episode.conversation for episode in active), strict=True):
            episodes[episode].append(reply)
            episode.add_reply(reply.text)
    return Arm(
        instrument=f"llama.cpp {tools.llama_cpp} on {tools.backend}, greedy, without flash attention",
        model_sha256=compute_file_sha256(model),
        trial=config,
        prompts_sha256=hash_prompts(chat_format, prompts, tasks),
        prompts=[
            transcripts.PromptTranscript(id=prompt.id, question=prompt.task.question, reply=reply)
            for prompt, reply in zip(prompts, prompt_replies, strict=True)
        ],
        tasks=[
            TaskTranscript(id=episode.task.id, question=episode.task.question, replies=replies, results=episode.results)
            for episode, replies in episodes.items()
        ],
    )


def _build_generation(chat_format: ChatFormat, tokens: list[bytes]) -> Generation:
    generated = b"".join(tokens)
    # NUL separates prompts, and this text may become part of the next prompt.
    text = generated.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")
    reasoning_turn_count, _ = measure_leading_reasoning(chat_format, text)
    after_reasoning = generated.split(chat_format.end_of_message.encode(), reasoning_turn_count)[-1]
    token_offsets = [0, *accumulate(map(len, tokens))]
    reasoning_tokens = bisect_left(token_offsets, len(generated) - len(after_reasoning))
    return Generation(text=text, tokens=len(tokens), reasoning_tokens=reasoning_tokens)
