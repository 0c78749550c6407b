// The worker thread that recomputes a pool's snapshots while the main thread checks its history.
import { parentPort, workerData } from "node:worker_threads";
import type { MessagePort } from "node:worker_threads";
import { receiveCommits } from "./commit-channel.ts";
import { recomputeSnapshots } from "./recompute-snapshots.ts";
import type { RecomputeJob } from "./recompute-snapshots.ts";
import { withLedger } from "./source.ts";
import type { LedgerFlags } from "./source.ts";

const { flags, job, port } = workerData as { flags: LedgerFlags; job: RecomputeJob; port: MessagePort };
parentPort!.postMessage(await withLedger(flags, (ledger) => recomputeSnapshots(ledger, job, receiveCommits(port))));
