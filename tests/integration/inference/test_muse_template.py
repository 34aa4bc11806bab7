from dataclasses import replace

from samebits._verify.evaluation.tasks.environment import Environment
from samebits._verify.inference.chat_formats import get_chat_format
from samebits._verify.inference.chat_formats.conversation import Turn
from samebits._verify.inference.chat_formats.messages import to_openai_chat
from samebits._verify.inference.server import TOOL_REQUIREMENTS, serve_model
from tests.support.chat import create_server_client
from tests.support.models import write_llama


def test_llama_server_template_matches_renderer(toolchain, tmp_path):
    muse = get_chat_format("muse")
    (template := tmp_path / "muse.jinja").write_text(muse.chat_template)
    conversations = [prompt.conversation for prompt in Environment(seed=1).generate_prompts(30)]
    conversations.append(replace(conversations[0], turns=(Turn("system", 'Sei "höflich".'), *conversations[0].turns)))
    model, options = write_llama(tmp_path / "tiny.gguf"), ("--chat-template-file", template)
    with (
        serve_model(toolchain.provide(TOOL_REQUIREMENTS), model, context=256, threads=1, options=options) as server,
        create_server_client(server) as client,
    ):
        for conversation in conversations:
            assert client.post("/apply-template", json=to_openai_chat(conversation)).json() == {
                "prompt": muse.render_prompt(conversation)
            }
