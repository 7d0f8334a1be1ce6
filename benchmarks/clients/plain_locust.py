"""A plain Locust user that streams and parses a response, and checks nothing."""

import json

from locust import HttpUser, task

BODY = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Write a note."}]}


class Reader(HttpUser):
    @task
    def read(self):
        response = self.client.post("/v1/chat/completions", json=BODY, stream=True)
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                json.loads(line[6:])
