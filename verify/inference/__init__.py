"""Run models: the llama.cpp runner, llama-server, an OpenAI-compatible client, and chat formats."""
