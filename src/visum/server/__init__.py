"""An OpenAI-compatible server with a web page. docs/server.md is its manual."""
