import { rmSync } from "node:fs";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { connect } from "leasehold";
import { expect, onTestFinished, test } from "vitest";
import { startTestBroker } from "../../support/broker.ts";
import { createPostgresUrl, HAS_POSTGRES } from "../../support/postgres-server.ts";
import { ADAPTER, submitAndWait } from "../../support/supervised.ts";
import { createTempDir } from "../../support/temp-dir.ts";
import { startPod } from "./pod.ts";
import { CHART, renderChart, runRuleTests } from "./tools.ts";

async function startDependencies() {
  const broker = await startTestBroker();
  const client = await connect(broker.connection);
  onTestFinished(() => client.close());
  const secrets = { nats: { LEASEHOLD_NATS_TOKEN: broker.token }, leasehold: { "http-token": "t".repeat(32) } };
  return { client, secrets, values: { natsUrl: broker.url, natsSecret: "nats" } };
}

test("a controller on SQLite and a pool run work, export what the rules query, and stop in time", async (context) => {
  const { client, secrets, values } = await startDependencies();
  const { findObject } = renderChart(context, {
    ...values,
    controller: { replicas: 1, ledger: { sqlite: true }, relay: "events" },
    metrics: { enabled: true, alerts: true },
    pools: {
      etl: {
        module: ADAPTER,
        poolKey: "shop",
        startupValuesSecret: { name: "shop", key: "values.json" },
        memberCredentialsSecret: { name: "shop", key: "process.env" },
        env: { GREETING: "$(NODE_OPTIONS) $$" },
        shutdownDeadlineSeconds: 0,
        killGraceSeconds: 1,
        autoscaling: { enabled: true, prometheusUrl: "http://prometheus:9090" },
      },
    },
  });
  const shop = {
    "values.json": JSON.stringify({ password: "secret" }),
    "process.env": `LEASEHOLD_NATS_TOKEN=${secrets.nats.LEASEHOLD_NATS_TOKEN}`,
  };
  const volumes = createTempDir();
  const controller = await startPod(findObject("StatefulSet"), secrets, volumes);
  const supervisor = await startPod(findObject("Deployment"), { ...secrets, shop });
  const pool = client.pool("etl").withPoolKey("shop");
  expect((await submitAndWait(pool, "values")).output).toMatchObject({ passwordLength: 6 });
  expect((await submitAndWait(pool, "variable", { input: "GREETING" })).output).toBe("$(NODE_OPTIONS) $$");
  expect((await submitAndWait(pool, "variable", { input: "NODE_OPTIONS" })).output).toBe("--max-old-space-size=360");

  const token = await controller.runCommand("token", "--scope", "metrics", "--expires-in", "never");
  const scrapeMetrics = async (pod: { url: string }, name: string) => {
    const [{ path, authorization }] = findObject("PodMonitor", name).spec.podMetricsEndpoints;
    return (await fetch(pod.url + path, { headers: authorization && { authorization: `Bearer ${token}` } })).text();
  };
  const text = (await scrapeMetrics(controller, "controller")) + (await scrapeMetrics(supervisor, "etl"));
  const kedaQuery: string = findObject("ScaledObject").spec.triggers[0].metadata.query;
  const rules = findObject("PrometheusRule").spec.groups.flatMap((group: any) => group.rules);
  const names = new Set([kedaQuery, ...rules.map(({ expr }: any) => expr)].join().match(/leasehold_\w+/g));
  expect(names.size).toBeGreaterThan(15);
  for (const name of names) expect(text).toContain(`# TYPE ${name.replace(/_bucket$/, "")} `);
  // Prometheus adds the `job` label.
  const job = findObject("PodMonitor", "controller").spec.podMetricsEndpoints[0].relabelings[0].replacement;
  const kedaSeries = kedaQuery.replaceAll(`job="${job}",`, "").match(/\w+\{.*?\}/g)!;
  expect(kedaSeries).toHaveLength(3);
  for (const series of kedaSeries) expect(text).toContain(`\n${series} `);

  // This work blocks its process, so the shutdown takes both the deadline and the kill grace.
  const blocked = await pool.submit({ tenantId: "acme", pipeline: "block" });
  await expect.poll(() => pool.execution(blocked)).toMatchObject({ status: "leased" });
  expect(await supervisor.terminate()).toBe(0);
  expect(await controller.terminate()).toBe(0);

  await startPod(findObject("StatefulSet"), secrets, volumes);
  await expect.poll(() => pool.execution(blocked)).toMatchObject({ status: "queued" });
});

test("a controller that cannot load one pool passes the readiness probe, and serves the others", async (context) => {
  const { client, secrets, values } = await startDependencies();
  const { findObject } = renderChart(context, { ...values, controller: { replicas: 1, ledger: { sqlite: true } } });
  const volumes = createTempDir();
  const first = await startPod(findObject("StatefulSet"), secrets, volumes);
  await client.pool("corrupt").configure();
  await client.pool("corrupt").submit({ tenantId: "original", pipeline: "sync" });
  await first.terminate();
  const database = new DatabaseSync(join(volumes, "data/ledger.db"));
  database.exec("UPDATE commits SET events = replace(events, 'original', 'modified'), facts = NULL");
  database.close();
  rmSync(join(volumes, "data/projections"), { recursive: true });

  const { url, runProbe } = await startPod(findObject("StatefulSet"), secrets, volumes);
  await expect(client.pool("corrupt").info()).rejects.toMatchObject({ code: "ledger_damaged" });
  expect((await fetch(`${url}/readyz`)).status).toBe(503);
  expect(await runProbe("readinessProbe")).toBe(200);
  await client.pool("etl").configure();
});

test("controllers on PostgreSQL accept each other's tokens, and are replaced in turn under a Python pool", async (context) => {
  context.skip(!HAS_POSTGRES, "needs PostgreSQL");
  const [{ client, secrets, values }, ledgerUrl] = await Promise.all([startDependencies(), createPostgresUrl()]);
  Object.assign(secrets.leasehold, { "ledger-url": ledgerUrl });
  const exec = `python3 "${join(CHART, "../../../examples/python/worker.py")}"`;
  const { findObject } = renderChart(context, { ...values, pools: { words: { exec } } });
  const startController = () => startPod(findObject("StatefulSet"), secrets);
  const controllers = await Promise.all([startController(), startController()]);
  const supervisor = await startPod(findObject("Deployment"), secrets);
  const token = await controllers[0].runCommand("token", "--tenant", "acme");

  for (const index of [1, 0]) {
    expect(await controllers[index]!.terminate()).toBe(0);
    controllers[index] = await startController();
    const { output } = await submitAndWait(client.pool("words"), "count-line", { input: "one two three" });
    expect(output).toBe(3);
  }
  for (const { url, runProbe } of controllers) {
    expect(await runProbe("readinessProbe")).toBe(200);
    const response = await fetch(`${url}/v1/pools/words/queue`, { headers: { authorization: `Bearer ${token}` } });
    expect(response.status).toBe(200);
  }

  // After the update, no alert is pending or firing.
  const headers = { authorization: `Bearer ${secrets.leasehold["http-token"]}` };
  const scrapes = [...controllers, supervisor].map(async ({ url }) => {
    const text = await (await fetch(`${url}/metrics`, { headers })).text();
    expect(text).toMatch(/^leasehold_(pool_role|supervisor_processes)\{/m);
    return [...text.matchAll(/^(leasehold_\w+)(?:\{(.*)\})? (\S+)$/gm)].map(([, name, labels = "", value]) => ({
      series: `${name}{job="leasehold",instance="${url}",${labels}}`,
      values: `${value}x5`,
    }));
  });
  runRuleTests(context, [
    {
      interval: "1m",
      input_series: (await Promise.all(scrapes)).flat(),
      promql_expr_test: [{ expr: "ALERTS", eval_time: "5m", exp_samples: [] }],
    },
  ]);
  expect(await supervisor.terminate()).toBe(0);
});
