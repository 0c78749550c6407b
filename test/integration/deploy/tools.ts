// Helm and promtool, from the PATH or from where scripts/deploy-tools.js installs them.
import { spawnSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import type { TestContext } from "vitest";
import { parseAllDocuments } from "yaml";
import { getBrokerSearchPath } from "../../../src/cli/broker/program.ts";
import { createTempDir } from "../../support/temp-dir.ts";

export const CHART = fileURLToPath(new URL("../../../deploy/helm/leasehold", import.meta.url));
export const RULES_FILE = join(CHART, "files/alerts.yaml");

/** Returns its output, or throws it. Skips the test if `program` is not installed, except under `.ci/run`. */
export function runTool(context: TestContext, program: "helm" | "promtool", args: string[], input?: string) {
  const env = { ...process.env, PATH: getBrokerSearchPath() };
  const { error, status, stdout, stderr } = spawnSync(program, args, { env, input, encoding: "utf8" });
  const isMissing = (error as NodeJS.ErrnoException | undefined)?.code === "ENOENT";
  context.skip(
    isMissing && process.env["LEASEHOLD_TEST_DEPLOY_TOOLS"] !== "required",
    `needs ${program} on the PATH; \`node scripts/deploy-tools.js\` installs it`,
  );
  if (status !== 0) throw error ?? new Error(stdout + stderr);
  return stdout;
}

/** Runs `promtool test rules` on the alert rules. Throws if one of `tests` fails. */
export function runRuleTests(context: TestContext, tests: object[]) {
  const file = join(createTempDir(), "tests.json");
  writeFileSync(file, JSON.stringify({ rule_files: [RULES_FILE], tests }));
  return runTool(context, "promtool", ["test", "rules", file]);
}

/** Returns the objects of `helm template`. Kubernetes parses YAML 1.1, in which an unquoted `no` is a boolean. */
export function renderChart(context: TestContext, values: object, release = "prod") {
  const args = ["template", release, CHART, "--namespace", "jobs", "--values", "-"];
  const documents = parseAllDocuments(runTool(context, "helm", args, JSON.stringify(values)), { version: "1.1" });
  const objects: any[] = documents.map((document) => document.toJS()).filter(Boolean);
  const errors = documents.flatMap((document) => document.errors);
  if (errors.length > 0) throw errors[0];
  const findObject = (kind: string, nameSuffix = "") =>
    objects.find((each) => each.kind === kind && each.metadata.name.endsWith(nameSuffix));
  return { objects, findObject };
}
