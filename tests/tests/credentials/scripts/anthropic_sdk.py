import anthropic

client = anthropic.Anthropic()
request = {"model": "small", "max_tokens": 9, "messages": [{"role": "user", "content": "Count."}]}
for event in client.messages.create(**request, stream=True):
    print(event.delta.text)
    client.models.list()

for forbidden in [
    lambda: client.messages.create(**request, tools=[{"type": "web_fetch_20250910", "name": "web_fetch"}]),
    lambda: client.messages.batches.list(),
]:
    try:
        forbidden()
    except anthropic.PermissionDeniedError as error:
        print(error.status_code)
