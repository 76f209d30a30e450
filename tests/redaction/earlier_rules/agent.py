# ruff: noqa: PLW1510
"""Sends what release 0.2.0 scrubbed and today's rules do not, and the reverse. That release recorded run.tape."""

import os
import subprocess
from pathlib import Path

import httpx

import softprobe_otel as sp

api = httpx.Client(base_url="http://127.0.0.1:8741", cookies={"theme": "solarized-dark"})
MADE_UP = "Zq7Lm2Xv9Rt4Kp8Wd3Hn6Yc5"


def post(path="/", **request):
    print(api.post(path, **request).json()["mark"])


# Scrubbed today, and not then.
post(headers={"Authentication": f"Bearer a{MADE_UP}"})
post(json={"user": "ann", "pwd": "Harbor4821!", "github_token": f"b{MADE_UP}"})
post(params={"pwd": "abc"}, data={"password1": "Lantern77"})
post(f"/api_key/c{MADE_UP}/items")
post(json={"prompt": f"- name: DB_PASSWORD\n  value: d{MADE_UP}\n" + "and so on " * 3000})
post(content=f"the key is npm_{MADE_UP}abcdefghijkl", headers={"Content-Type": "text/plain"})
post(files={"file": b"\xff\0token: e" + MADE_UP.encode() + b"\n"})
post(json={"prompt": f"use {os.environ['OPENAI_KEY_2']} and {os.environ['DB_PASSWORD']}"})
post(json={"prompt": Path("app.ini").read_text()})
print(subprocess.run(["wc", "-c"], input=f"token: f{MADE_UP}\n", capture_output=True, text=True).stdout.strip())
print(subprocess.run(["true", "--pwd", "Meadow19"]).returncode)

# Scrubbed then, and not today.
post(json={"password": "varchar(255)", "name": "varchar(255)", "license_key": "apache-2.0"})
post(
    json={"prompt": "solarized-dark, please, and update lm-studio"}, headers={"X-Api-Key": os.environ["LOCAL_API_KEY"]}
)
post(json={"prompt": 'password = "keys/prod-2027.pem"'})
post(json={"schema": api.get("/schema").json()})

# Scrubbed by both, under another name.
post(json={"pwd": f"g{MADE_UP}"})
for key in (os.environ["GROQ_KEY_2"], f"h{MADE_UP}"):
    post("/me", headers={"Authorization": f"Bearer {key}"})
print(sp.wrap_tool_call(operation="look", args=[{"secret": "Hunter4821", "password": "Passwort"}], fn=os.getpid))
