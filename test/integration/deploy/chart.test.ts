import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { parse } from "yaml";
import { expandVariables } from "./pod.ts";
import { CHART, renderChart, runTool } from "./tools.ts";

const readProjectFile = (path: string) => readFileSync(join(CHART, "../../..", path), "utf8");
const AUTOSCALING = { enabled: true, prometheusUrl: "http://prometheus:9090" };
const STARTUP_VALUES = { name: "shop", key: "values.json" };
const FULL_VALUES = {
  metrics: { enabled: true, alerts: true },
  pools: { etl: { module: "/app/etl.mjs" }, py: { exec: "python3 worker.py", autoscaling: AUTOSCALING } },
};
const createPoolValues = (fields: object) => ({ pools: { etl: { module: "/app/etl.mjs", ...fields } } });

test("the chart passes `helm lint`, and has the package's version", (context) => {
  for (const values of [{}, FULL_VALUES]) {
    const output = runTool(context, "helm", ["lint", "--strict", CHART, "--values", "-"], JSON.stringify(values));
    expect(output).toContain("0 chart(s) failed");
  }
  const { version } = JSON.parse(readProjectFile("package.json"));
  expect(parse(readFileSync(join(CHART, "Chart.yaml"), "utf8"))).toMatchObject({ version, appVersion: version });
});

test("each example of the guide renders", (context) => {
  const examples = [...readProjectFile("docs/guides/kubernetes.md").matchAll(/^```yaml\n(.*?)^```/gms)];
  expect(examples.length).toBeGreaterThan(2);
  for (const [, example] of examples) expect(renderChart(context, parse(example!)).objects).not.toEqual([]);
});

test("each pod runs as the image's user without privileges, and has its own budget and monitor", (context) => {
  const { objects } = renderChart(context, FULL_VALUES);
  const [runAsUser, runAsGroup] = /^USER (\d+):(\d+)$/m.exec(readProjectFile("Dockerfile"))!.slice(1).map(Number);
  const templates = objects.flatMap(({ spec }) => spec.template ?? []);
  expect(templates).toHaveLength(3);
  for (const { metadata, spec } of templates) {
    expect(spec).toMatchObject({
      enableServiceLinks: false,
      automountServiceAccountToken: false,
      securityContext: { runAsNonRoot: true, runAsUser, runAsGroup },
      containers: [{ securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false } }],
    });
    const selecting = objects.filter(({ spec: { selector } }) => {
      const labels = Object.entries(selector?.matchLabels ?? {});
      return labels.length > 0 && labels.every(([name, value]) => metadata.labels[name] === value);
    });
    expect(selecting.map(({ kind }): string => kind).sort()).toEqual(
      expect.toBeOneOf([
        ["Deployment", "PodDisruptionBudget", "PodMonitor"],
        ["PodDisruptionBudget", "PodMonitor", "StatefulSet"],
      ]),
    );
  }
  expect(objects.map(({ kind }) => kind)).not.toContain("Secret");
});

test("a pool overrides the defaults, even with 0 or false, and affects no other workload", (context) => {
  const { findObject } = renderChart(context, {
    ...FULL_VALUES,
    env: { SHARED: "all" },
    poolDefaults: { autoscaling: AUTOSCALING, memoryMi: 1_048_704 },
    pools: {
      a: { module: "a", replicas: 0, processes: { min: 0 }, autoscaling: { enabled: false }, env: { OWN: "a" } },
      b: { exec: "b", shutdownDeadlineSeconds: 600, autoscaling: { minReplicas: 0, slots: 3 } },
    },
  });
  const [a, b] = ["-a", "-b"].map((suffix) => findObject("Deployment", suffix).spec);
  const listVariables = ({ template }: any) => template.spec.containers[0].env.map(({ name }: any) => name);
  expect([a.replicas, b.replicas]).toEqual([0, undefined]);
  expect(a.template.spec.containers[0].args).toEqual(expect.arrayContaining(["--min=0", "--max-memory-mb=262144"]));
  expect(a.template.spec.containers[0].resources.limits).toEqual({ memory: "1048704Mi" });
  expect(listVariables(a)).toEqual(["LEASEHOLD_NATS_URL", "NODE_OPTIONS", "OWN", "SHARED"]);
  expect(listVariables(b)).toEqual(["LEASEHOLD_NATS_URL", "NODE_OPTIONS", "SHARED"]);
  expect(b.template.spec.containers[0].args).toContain("--max-memory-mb=262048");
  expect(b.template.spec.terminationGracePeriodSeconds).toBe(610);
  expect(findObject("ScaledObject", "-a")).toBeUndefined();
  expect(findObject("ScaledObject").spec).toMatchObject({
    scaleTargetRef: { name: "leasehold-prod-pool-b" },
    minReplicaCount: 0,
    triggers: [{ metadata: { threshold: "12" } }],
  });
});

test("only a volume that holds the ledger outlives its pod's removal", (context) => {
  const getPolicy = (controller: object) =>
    renderChart(context, { controller }).findObject("StatefulSet").spec.persistentVolumeClaimRetentionPolicy;
  expect(getPolicy({})).toEqual({ whenDeleted: "Delete", whenScaled: "Delete" });
  expect(getPolicy({ replicas: 1, ledger: { sqlite: true } })).toEqual({ whenDeleted: "Retain", whenScaled: "Retain" });
});

test("users' values stay text through YAML and the kubelet's expansion", (context) => {
  const texts = ["no", "1e3", "010", "null", "a: b #c", "$(HOME) $$ $", `"'\\\n- x`, "{{ .Values }}", "é😀", "-x"];
  const pools = Object.fromEntries(
    texts.map((text, index) => [
      `${index}`,
      { module: text, poolKey: text, env: { Y: text }, podAnnotations: { text } },
    ]),
  );
  const { findObject } = renderChart(context, { pools }, "123");
  for (const [index, text] of texts.entries()) {
    const { metadata, spec } = findObject("Deployment", `-${index}`).spec.template;
    const { args, env } = spec.containers[0];
    const expand = (value: string) => expandVariables(value, { HOME: "/home/node" });
    expect(args.slice(-3).map(expand)).toEqual([`--pool-key=${text}`, "--", text]);
    expect(expand(env.find(({ name }: any) => name === "Y").value)).toBe(text);
    expect(metadata).toMatchObject({ annotations: { text }, labels: { "app.kubernetes.io/instance": "123" } });
  }
});

test("names are valid and distinct for any release and pool name", (context) => {
  const pools = Object.fromEntries(["a", "b"].map((last) => ["p".repeat(57) + last, FULL_VALUES.pools.py]));
  const names = ["1.a", "1-a", "r".repeat(52) + "a", "r".repeat(52) + "b"].flatMap((release) =>
    renderChart(context, { ...FULL_VALUES, pools }, release).objects.map(({ kind, metadata }) => {
      expect(metadata.name).toMatch(/^[a-z][-a-z0-9]{0,50}[a-z0-9]$/);
      for (const value of Object.values(metadata.labels)) expect(value).toMatch(/^.{1,63}$/);
      return `${kind}/${metadata.name}`;
    }),
  );
  expect(new Set(names).size).toBe(names.length);
});

test.for<[string, object]>([
  ["controller.replicas (2) must be 1", { controller: { ledger: { sqlite: true } } }],
  [
    "persistent must be true",
    { controller: { replicas: 1, ledger: { sqlite: true }, storage: { persistent: false } } },
  ],
  ["natsUrl must not have credentials", { natsUrl: "nats://user:password@nats" }],
  ["env.LEASEHOLD_NATS_NKEY would put a secret", { env: { LEASEHOLD_NATS_NKEY: "SU" } }],
  ["the chart sets LEASEHOLD_LEDGER", { controller: { env: { LEASEHOLD_LEDGER: "ledger.db" } } }],
  ["A is in both env and secretEnv", { env: { A: "" }, secretEnv: { A: STARTUP_VALUES } }],
  ["pools.etl: specify either module or exec", createPoolValues({ exec: "true" })],
  ["processes.min (5) must be at most processes.max (4)", createPoolValues({ processes: { min: 5 } })],
  ["memoryMi (512) must be at least 768", createPoolValues({ memoryMi: 512 })],
  ["args must not have --shutdown-deadline,", createPoolValues({ args: ["--shutdown-deadline=1h"] })],
  ["needs autoscaling.prometheusUrl", createPoolValues({ autoscaling: { enabled: true } })],
  ["minReplicas (11) must be at most", createPoolValues({ autoscaling: { ...AUTOSCALING, minReplicas: 11 } })],
  ["needs poolKey", createPoolValues({ autoscaling: AUTOSCALING, startupValuesSecret: STARTUP_VALUES })],
  ["set metrics.enabled", createPoolValues({ autoscaling: AUTOSCALING })],
  // The schema rejects these, and Helm's message names the field.
  ["replicaCount", { controller: { replicaCount: 3 } }],
  ["VERSION", { env: { VERSION: 1.1 } }],
  ["runAsUser", createPoolValues({ podSecurityContext: { runAsUser: 0 } })],
  ["maxUnavailable", createPoolValues({ maxUnavailable: 0 })],
  ["My_Pool", { pools: { My_Pool: { module: "a" } } }],
])("unsafe values are rejected: %s", ([message, values], context) => {
  // Without Helm this skips the test, which `toThrow` would prevent.
  runTool(context, "helm", ["version"]);
  expect(() => renderChart(context, values)).toThrow(message);
});
