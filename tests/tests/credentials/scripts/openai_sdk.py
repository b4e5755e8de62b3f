import openai

client = openai.OpenAI()
messages = [{"role": "user", "content": "Count."}]
for chunk in client.chat.completions.create(model="small", messages=messages, stream=True):
    print(chunk.choices[0].delta.content)
    client.models.list()

for forbidden in [
    lambda: client.responses.create(model="small", input="Look.", tools=[{"type": "web_search"}]),
    lambda: client.files.list(),
]:
    try:
        forbidden()
    except openai.PermissionDeniedError as error:
        print(error.status_code)
