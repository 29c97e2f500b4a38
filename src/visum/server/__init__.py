"""A server of OpenAI's, Ollama's and Anthropic's protocols, with a web page. docs/server.md is its manual."""
