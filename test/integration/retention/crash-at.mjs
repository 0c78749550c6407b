// Preloaded into a controller. Kills it with SIGKILL at the store call that `CRASH_AT` names.
import { decodeUntypedCommit } from "../../../dist/src/storage/ledger/chain.js";
import { SqliteLedger } from "../../../dist/src/storage/ledger/sqlite/sqlite-ledger.js";

/** `name` is a method, or the type of an appended event. */
const [moment, name] = process.env.CRASH_AT.split(" ");

for (const method of ["append", "trim", "redact", "deleteStream", "purge"]) {
  const original = SqliteLedger.prototype[method];
  SqliteLedger.prototype[method] = async function (...args) {
    const names =
      method === "append"
        ? args
            .slice(1)
            .flatMap(decodeUntypedCommit)
            .map(({ type }) => type)
        : [method];
    if (moment === "before" && names.includes(name)) process.kill(process.pid, "SIGKILL");
    const result = await original.apply(this, args);
    if (moment === "after" && names.includes(name)) process.kill(process.pid, "SIGKILL");
    return result;
  };
}
