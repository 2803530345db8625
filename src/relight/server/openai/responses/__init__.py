"""OpenAI's Responses protocol, with the store of its responses.

Stored responses live in the server's memory, with the journal behind that. The front knows nothing of them.
"""
