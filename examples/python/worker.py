"""Counts words, with one child execution for each line of a text. Run it with `leasehold run --exec`."""
import json, traceback

# Two files, because a write to a text file discards what that file has read ahead.
reader, writer = open(3, encoding="utf-8"), open(3, "w", closefd=False)
messages = map(json.loads, reader)

def send_message(type, **fields):
    print(json.dumps({"type": type, **fields}), file=writer, flush=True)

def send_request(lease, type, **fields):
    send_message(type, token=lease["token"], **fields)
    while (reply := next(messages))["type"] != "reply":
        lease["isAborted"] = lease.get("isAborted") or reply["type"] == "abort"
    if lease.get("isAborted") or "error" in reply:
        raise RuntimeError(reply["error"]["message"] if "error" in reply else "the lease was aborted")
    return reply["result"]

def count_line(lease):
    return "complete", {"output": len(lease["input"].split())}

def count_text(lease):
    if lease["waitCount"] == 0:
        for index, line in enumerate(lease["input"]["lines"]):
            child_id = f"{lease['executionId']}/{index}"
            send_request(lease, "submit", work={"executionId": child_id, "pipeline": "count-line", "input": line})
        return "waitForChildren", {}
    word_count, after = 0, None
    while True:
        page = send_request(lease, "listChildren", after=after)
        word_count += sum(child["output"] for child in page["entries"])
        if (after := page["next"]) is None:
            break
    previous_count = send_request(lease, "getState", name="wordCount")
    send_request(lease, "setState", name="wordCount", value=str(word_count))
    send_message("log", token=lease["token"], message="counted", fields={"wordCount": word_count})
    return "complete", {"output": {"wordCount": word_count, "change": word_count - int(previous_count or 0)}}

PIPELINES = {"count-text": count_text, "count-line": count_line}
send_message("ready", pipelines=list(PIPELINES))
for lease in (message for message in messages if message["type"] == "work"):
    try:
        outcome, fields = PIPELINES[lease["pipeline"]](lease)
        send_message(outcome, token=lease["token"], **fields)
    except Exception as error:
        send_message("fail", token=lease["token"], message=repr(error), stack=traceback.format_exc())
