"""`toolsoak simulate`: a stand-in for vLLM that answers from the request alone and injects chosen faults."""
