"""Fine-tuning a language model on chats, on prompts with their answers, or on plain text."""
