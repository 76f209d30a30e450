"""A chat that resends its history, with a field that varies and one that is private."""

import hashlib
import os

import httpx

messages = [{"role": "system", "content": " ".join(f"Rule {number}: be brief." for number in range(200))}]
with httpx.Client(headers={"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}) as client:
    for turn in range(4):
        messages.append({"role": "user", "content": f"Question {turn} of tenant {os.environ['TENANT']}"})
        body = {"model": "small", "messages": messages, "nonce": os.urandom(4).hex(), "user": {"ssn": "078-05-1120"}}
        answer = client.post("http://model.test/chat/completions", json=body, headers={"X-Run": os.urandom(4).hex()})
        messages.append(answer.json()["choices"][0]["message"])
        print(messages[-1])
    print(hashlib.sha256(client.get("http://shop.test/catalogue").content).hexdigest())
