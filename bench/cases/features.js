// Each feature at one size and at ten times that. A ratio near or above 1 means that its cost grows with its work.
import { writeFileSync } from "node:fs";
import { Agent, request } from "node:http";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { startMember, startWorker } from "../../dist/src/sdk/member-entry.js";
import { startActors, waitUntil } from "../harness/cycles.js";
import { runConcurrently, createInput } from "../harness/load.js";
import { startController } from "../harness/servers.js";
import { measureAtTwoSizes, TOKEN } from "../harness/two-sizes.js";

const input = createInput(200);
const getTenantId = (index) => `tenant-${index % 50}`;
const createJob = (index) => ({ tenantId: getTenantId(index), pipeline: "noop", input });

async function readAllPages(page) {
  for (let after; after !== null;) after = (await page({ limit: 1_000, after })).next;
}

export const state = measureAtTwoSizes(12_800, "calls", async ({ address, pool, count, measureStep, closeAtEnd }) => {
  const calls = {
    "`state.set`": (lease, index) => lease.state.set("cursor", String(index)),
    "`state.get`": (lease) => lease.state.get("cursor"),
    "`commit` of a child submission and a cursor": (lease, index) =>
      lease.commit({ submit: [{ pipeline: "load", input, poolKey: "idle" }], state: { cursor: String(index) } }),
  };
  const work = (lease) =>
    runConcurrently({ window: 1, count: count / 64 }, (index) => calls[lease.pipeline](lease, index));
  await closeAtEnd(startMember({ ...address, pool: "bench", slots: 64, work }));
  for (const pipeline of Object.keys(calls)) {
    const run = async (index) =>
      pool.result(await pool.submit({ ...createJob(index), pipeline, instance: `i${index}` }));
    await measureStep(pipeline, () => runConcurrently({ count: 64 }, run));
  }
});

export const containers = measureAtTwoSizes(
  1_000,
  "containers",
  async ({ address, pool, count, measureStep, closeAtEnd, runCli }) => {
    let runs = 0;
    const addWorker = () => closeAtEnd(startWorker({ ...address, pool: "bench", run: () => (runs += 1) }));
    const first = await addWorker();
    await measureStep("Ensure and start", async () => {
      await runConcurrently({ count }, (index) =>
        pool.ensureContainer({ tenantId: getTenantId(index), containerId: `c${index}`, metadata: input }),
      );
      await waitUntil(() => runs === count);
    });
    await measureStep("`container list`", () => runCli("container", "list"));
    await addWorker();
    await measureStep("Move to another worker", () => first.drain().then(() => waitUntil(() => runs === 2 * count)));
  },
);

export const pools = measureAtTwoSizes(
  100,
  "pools",
  async ({ address, client, count, measureStep, environment, rig }) => {
    const forEachPool = (action) => runConcurrently({ count }, (index) => action(client.pool(`pool-${index}`), index));
    await measureStep("Create", () => forEachPool((pool) => pool.configure()));
    await measureStep("A submit to each", () => forEachPool((pool, index) => pool.submit(createJob(index))));
    await measureStep("Restart", async () => {
      await rig.controller.stop("SIGKILL");
      rig.controller = await startController(environment, address);
    });
  },
);

export const schedules = measureAtTwoSizes(2_000, "schedules", async ({ pool, count, measureStep }) => {
  const createSchedule = (index) => ({ tenantId: `tenant-${index}`, scheduleId: "sync", submit: { pipeline: "noop" } });
  const createCron = (index) => ({ cron: `${index % 60} ${index % 24} 1 * *`, timeZone: "Europe/Berlin" });
  await measureStep("Ensure, by interval", () =>
    runConcurrently({ count }, (index) => pool.ensureSchedule({ ...createSchedule(index), everyMs: 3_600_000 })),
  );
  await measureStep("Ensure, by cron", () =>
    runConcurrently({ count }, (index) => pool.ensureSchedule({ ...createSchedule(index), ...createCron(index) })),
  );
});

export const backlog = measureAtTwoSizes(
  10_000,
  "executions",
  async ({ pool, count, measureStep, runCli, environment, controller }) => {
    const file = join(environment.dir, "work.jsonl");
    writeFileSync(file, Array.from({ length: count }, (_, index) => `${JSON.stringify(createJob(index))}\n`).join(""));
    await measureStep("`submit --file`", () => runCli("submit", "--file", file));
    await measureStep("Page through `queue()`", () => readAllPages((paging) => pool.queue(paging)));
    await measureStep("`cancelMany`", () => pool.cancelMany({ allTenants: true, status: "queued" }));
    await measureStep("`retryMany`", () => pool.retryMany({ allTenants: true, status: "cancelled" }));

    const agent = new Agent({ keepAlive: true });
    environment.defer(() => agent.destroy());
    const options = {
      agent,
      method: "POST",
      headers: { authorization: `Bearer ${TOKEN}`, "content-type": "application/json" },
    };
    const post = async (body) => {
      const response = await new Promise((resolve, reject) => {
        request(`${controller.httpUrl}/v1/pools/bench/submit`, options, resolve)
          .on("error", reject)
          .end(JSON.stringify(body));
      });
      const answer = await text(response);
      if (response.statusCode !== 200) throw new Error(answer);
    };
    await measureStep("HTTP submit", () => runConcurrently({ count }, (index) => post(createJob(index))));
    await measureStep("HTTP submit, 100 a request", () =>
      runConcurrently({ window: 4, count: count / 100 }, () =>
        post(Array.from({ length: 100 }, (_, index) => createJob(index))),
      ),
    );
  },
);

export const ledger = measureAtTwoSizes(
  90_000,
  "events",
  async ({ address, pool, count, measureStep, runCli, environment, controller }) => {
    await (await startActors(environment, "leasehold", address)).measureRate({ count: count / 3 });
    const file = join(environment.dir, "export.jsonl");
    await measureStep("`events()`", async () => {
      for await (const _ of pool.events());
    });
    await measureStep("Server-sent events", async () => {
      const headers = { authorization: `Bearer ${TOKEN}`, accept: "text/event-stream" };
      const { body } = await fetch(`${controller.httpUrl}/v1/pools/bench/events?until=${new Date().toISOString()}`, {
        headers,
      });
      await body.pipeTo(new WritableStream());
    });
    await measureStep("Page through `executions()`", () => readAllPages((paging) => pool.executions(paging)));
    await measureStep("`usage`", () => runCli("usage"));
    await measureStep("`audit verify`", () => runCli("audit", "verify"));
    await measureStep("`audit show`", () => runCli("audit", "show", "--tenant", getTenantId(7)));
    await measureStep("`queue --at`", () => runCli("queue", "--at", String(count - 100)));
    await measureStep("`audit export`", () => runCli("audit", "export", "--output", file));
    await measureStep("`ledger import`", () =>
      runCli("ledger", "import", file, "--ledger", join(environment.dir, "copy.db")),
    );
  },
);
