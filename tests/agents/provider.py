"""OpenAI's chat API, in memory, for the frameworks' real model classes."""

import json

import httpx
import openai

CUT = 200


def client(*statuses, headers=None):
    """It answers with those statuses, and then with "Hello there". `.seen` has the requests.

    With the status CUT, its stream ends cleanly after the first word.
    """
    statuses, seen = list(statuses), []

    def handle(request):
        seen.append(json.loads(request.content))
        if (status := statuses.pop(0) if statuses else None) not in (None, CUT):
            return httpx.Response(status, json={"error": {"message": "no"}}, headers=headers)
        head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        chunks = [
            {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "Hello"}}]},
            {"choices": [{"index": 0, "delta": {"content": " there"}, "finish_reason": "stop"}]},
            {
                "choices": [],
                "usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5},
            },
        ]
        asks_for_usage = seen[-1].get("stream_options", {}).get("include_usage")
        chunks = chunks[: 1 if status == CUT else 3 if asks_for_usage else 2]
        body = "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
        return httpx.Response(200, text=body, headers={"content-type": "text/event-stream"})

    http = httpx.AsyncClient(transport=httpx.MockTransport(handle))
    made = openai.AsyncOpenAI(
        api_key="none", base_url="http://provider.test", http_client=http, max_retries=0
    )
    made.seen = seen
    return made
