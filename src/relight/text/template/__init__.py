"""What a chat template can show, found by rendering samples, and how a conversation is fitted to that."""
