import { expect, test } from "vitest";
import { startNode } from "../../support/processes.ts";

const MODULE_URL = new URL("../../../dist/src/cli/common/exit.js", import.meta.url);

test.for(["SIGINT", "SIGTERM"])(
  "a %s that npm duplicates counts once, and a later one ends the process",
  async (name) => {
    const script = `
    import { waitForStopSignal } from "${MODULE_URL.href}";
    const sendSignal = () => process.kill(process.pid, "${name}");
    setInterval(sendSignal, 50);
    await waitForStopSignal();
    sendSignal();
    console.log("stopping");`;
    const { child, exited, stdout } = startNode(["--input-type=module", "--eval", script]);
    await exited;
    expect([stdout, child.signalCode]).toEqual([["stopping"], name]);
  },
);
