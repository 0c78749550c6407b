// A member that prints each execution that it starts. The first attempt of the pipeline `hold` lasts until standard input ends.
import { writeSync } from "node:fs";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { startMember } from "leasehold/member";

const memberId = process.argv[2];
// Not buffered, so that a kill loses no line.
const printLine = (line) => writeSync(1, `${line}\n`);

const member = await startMember({
  pool: "etl",
  memberId,
  async work({ executionId, pipeline, attempt, instance, state }) {
    printLine(`start ${executionId}`);
    await (pipeline === "hold" && attempt === 1 ? text(process.stdin) : setTimeout(2));
    if (instance !== null)
      printLine(`write ${(await state.set("writer", memberId).catch(({ code }) => code)) ?? "ok"}`);
    printLine(`end ${executionId}`);
    return memberId;
  },
});
printLine("ready");
await member.closed();
