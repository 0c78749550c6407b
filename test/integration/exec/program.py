"""The program of the exec tests. The execution's pipeline selects a function, and the arguments are `ready` fields."""
import json, os, signal, subprocess, sys, threading, time

reader, writer = open(3, "rb", buffering=0), open(3, "wb", closefd=False)
startup_values = json.loads(reader.readline())["startupValues"]
steps, earlier_tokens = [], []


def write_bytes(data):
    writer.write(data)
    writer.flush()


def send_message(type, **fields):
    write_bytes(json.dumps({"type": type, **fields}).encode() + b"\n")


def read_message(type):
    while (message := json.loads(reader.readline()))["type"] != type:
        pass
    return message


def mark_started(lease, pid=None):
    send_message("progress", token=lease["token"], value={"pid": pid or os.getpid()})


def describe(lease):
    pids = {"pid": os.getpid(), "memberPid": os.getsid(0)}
    return {**pids, "lease": lease, "steps": steps, "values": startup_values, "env": dict(os.environ)}


def send_outcome(lease):
    """Sends the input as the outcome of the first attempt."""
    if lease["attempt"] == 1:
        send_message(token=lease["token"], **lease["input"])
        return NO_OUTCOME


def send_requests(lease):
    for request in lease["input"]:
        send_message(**{"token": lease["token"], **request})
    return [read_message("reply") for request in lease["input"] if request["type"] not in ("log", "progress")]


def send_late_request(lease):
    send_message("setState", token=earlier_tokens[-1], name="cursor", value="late")
    return read_message("reply")


def send_late_failure(lease):
    send_message("complete", token=earlier_tokens[-1], output="late")
    send_message("fail", token=earlier_tokens[-1], message="late failure")


def write_raw(lease):
    write_bytes(lease["input"].replace("TOKEN", str(lease["token"])).encode("latin1"))
    return NO_OUTCOME


def write_endless_line(lease):
    while True:
        write_bytes(b"x" * 65536)


def ignore_replies(lease):
    while True:
        send_message("getState", token=lease["token"], name="cursor", id="x" * 1_000_000)


def print_lines(lease):
    for index in range(lease["input"]):
        print(f"line {index} " + "x" * 100)
    print(json.dumps({"type": "complete", "token": lease["token"], "output": "printed"}), end="")
    return "sent"


def wait_for(lease):
    """Waits for a message of the type in the input. The second attempt completes."""
    if lease["attempt"] == 1:
        mark_started(lease)
        message = read_message(lease["input"])
        if message["type"] == "abort":
            raise RuntimeError(message["code"])
        send_message("yield", token=lease["token"])
        return NO_OUTCOME


def wait_for_file(lease):
    mark_started(lease)
    while not os.path.exists(lease["input"]):
        time.sleep(0.02)
    return os.getpid()


def hang(lease):
    if lease["attempt"] == 1:
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        signal.signal(signal.SIGTERM, signal.SIG_IGN if lease["input"] == "ignore" else signal.SIG_DFL)
        mark_started(lease, [os.getpid(), child.pid, os.getppid(), os.getsid(0)])
        child.wait()
        raise RuntimeError("the subprocess ended")


def leave_subprocess(lease):
    daemon = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, stdout=subprocess.PIPE)
    raise RuntimeError(json.dumps([subprocess.Popen(["sleep", "600"]).pid, int(daemon.stdout)]))


def leave_thread(lease):
    threading.Timer(lease["input"], os._exit, [3]).start()
    return os.getpid()


def run_helpers(lease):
    threading.Timer(0.02, lambda: None).start()
    subprocess.run(["true"])
    return os.getpid()


def crash(lease):
    if lease["attempt"] <= lease["input"]:
        send_message("log", token=lease["token"], message="about to crash")
        print("fatal:", startup_values.get("password"), file=sys.stderr)
        os._exit(3)


def read_until_error(lease):
    if lease["attempt"] == 1:
        mark_started(lease)
        while "error" not in (reply := send_requests(lease)[0]):
            time.sleep(0.05)
        open(lease["instance"], "w").close()
        raise RuntimeError(reply["error"]["code"])


def allocate(lease):
    steps.append(b"x" * (lease["input"] << 20))
    return os.getpid()


NO_OUTCOME = object()
send_message("ready", **json.loads(sys.argv[1] if len(sys.argv) > 1 else "{}"))
for message in map(json.loads, reader):
    type, token = message["type"], message.get("token")
    try:
        if type == "work":
            output = globals()[message["pipeline"]](message)
            earlier_tokens.append(token)
            if output is not NO_OUTCOME:
                send_message("complete", token=token, output=output)
        elif type in ("enter", "leave"):
            steps.append(f"{type} {message['participant']} {message['tenantId']}")
            if message["tenantId"] == f"{type}-{message['participant']}":
                raise RuntimeError(f"cannot {type}")
            send_message("complete", token=token)
    except Exception as error:
        send_message("fail", token=token, message=str(error))
