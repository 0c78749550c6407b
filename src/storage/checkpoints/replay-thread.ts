// The worker thread of `runReplayThread`.
import { parentPort, workerData } from "node:worker_threads";
import { systemClock } from "../../platform/clock.ts";
import { systemRandom } from "../../platform/random.ts";
import { openLedger } from "../open-ledger.ts";
import type { ReplayThreadData } from "./replay-jobs.ts";
import { Replica } from "./replica.ts";
import { buildSnapshotAt } from "./snapshot-writer.ts";

const { ledgerLocation, pool, job } = workerData as ReplayThreadData;
const ledger = await openLedger(ledgerLocation, { isReadOnly: job.type === "rebuild" });
const options = { ...job, ledger, pool, clock: systemClock, random: systemRandom };
const running = options.type === "rebuild" ? Replica.rebuild(options) : buildSnapshotAt(options, options.position);
parentPort!.postMessage(await running.finally(() => ledger.close()));
