"""`anytune serve`: OpenAI's chat API and a chat page, on Starlette."""
