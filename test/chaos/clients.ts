// Tenant clients that submit, cancel and wait for results, and an event subscriber. They record every reply.
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "leasehold";
import type { Pool } from "leasehold";
import { onTestFinished } from "vitest";
import { createSeededRandom } from "../support/seeded-random.ts";
import type { SeededRandom } from "../support/seeded-random.ts";

export const TENANTS = ["acme", "bolt", "core", "dune"];
const LOOPS_PER_TENANT = 3;
const MAX_THINK_TIME_MS = 300;

export interface SubmissionRecord {
  readonly tenantId: string;
  readonly executionId: string;
  readonly input: unknown;
  /** False if the submit timed out, in which case it may or may not have been accepted. */
  isAcknowledged: boolean;
  isCancelled?: boolean;
  outcome?: { status: string; output: unknown };
}

function ignoreUnavailable(error: any) {
  if (error.code !== "unavailable") throw error;
  return undefined;
}

async function submitAndWait(pool: Pool, submission: SubmissionRecord, random: SeededRandom) {
  const { tenantId, executionId, input } = submission;
  const instance = random.pick(["left", "right", undefined]);
  const work = {
    pipeline: "count",
    input,
    instance,
    executionClass: random.nextInteger(2),
    delayMs: random.pick([0, 0, 0, 200]),
  };
  const ref = await pool.submit({ tenantId, executionId, ...work }).catch(ignoreUnavailable);
  if (ref === undefined) return;
  submission.isAcknowledged = true;
  if (random.nextInteger(10) === 0)
    submission.isCancelled = (await pool.cancel(ref).catch(ignoreUnavailable)) === "cancelled";
  const { status, output } = await pool.result(ref);
  submission.outcome = { status, output };
}

export async function startClients(connection: { servers: string; token: string }, operator: Pool, seed: number) {
  const submissions: SubmissionRecord[] = [];
  const cursors: string[] = [];
  const stopped = new AbortController();
  const unsubscribed = new AbortController();
  onTestFinished(() => [stopped, unsubscribed].forEach((each) => each.abort()));

  async function runSubmitLoop(pool: Pool, tenantId: string, index: number) {
    const random = createSeededRandom(`${seed} ${tenantId} ${index}`);
    for (let count = 1; !stopped.signal.aborted; count += 1) {
      const input = { workMs: random.pick([0, 0, 5, 20, 50, 400]), failsOnce: random.nextInteger(10) === 0 };
      submissions.push({ tenantId, executionId: `${index}-${count}`, input, isAcknowledged: false });
      await submitAndWait(pool, submissions.at(-1)!, random);
      await sleep(random.nextInteger(MAX_THINK_TIME_MS));
    }
  }

  const pools = await Promise.all(
    TENANTS.map(async (tenantId) => {
      const client = await connect({ ...connection, tenantId, requestTimeoutMs: 3_000 });
      onTestFinished(() => client.close());
      return client.pool(operator.name);
    }),
  );
  const loops = Promise.all(
    TENANTS.flatMap((tenantId, tenantIndex) =>
      Array.from({ length: LOOPS_PER_TENANT }, (_, index) => runSubmitLoop(pools[tenantIndex]!, tenantId, index)),
    ),
  );
  const subscription = (async () => {
    for await (const { cursor } of operator.events({ follow: true, signal: unsubscribed.signal })) cursors.push(cursor);
  })();
  // Both are awaited later, and a rejection fails the run then.
  for (const each of [loops, subscription]) each.catch(() => {});

  return {
    submissions,
    /** The cursors that the subscriber received, in order. */
    cursors,
    /** Resolves once every acknowledged submit has had its result. */
    stopSubmitting() {
      stopped.abort();
      return loops;
    },
    unsubscribe() {
      unsubscribed.abort();
      return subscription;
    },
  };
}
