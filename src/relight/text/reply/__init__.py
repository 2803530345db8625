"""The parts of a chat reply: reasoning, text and tool calls. How they are told apart, and how calls are enforced."""
