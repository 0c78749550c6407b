"""Completes each execution with the number of its input's fields."""
import json

reader, writer = open(3, encoding="utf-8"), open(3, "w", closefd=False)
print(json.dumps({"type": "ready"}), file=writer, flush=True)
for message in map(json.loads, reader):
    if message["type"] == "work":
        outcome = {"type": "complete", "token": message["token"], "output": len(message["input"])}
        print(json.dumps(outcome), file=writer, flush=True)
