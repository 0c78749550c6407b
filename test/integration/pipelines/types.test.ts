import { fileURLToPath } from "node:url";
import { expect, test } from "vitest";
import { startNode } from "../../support/processes.ts";

const cwd = fileURLToPath(new URL("../../..", import.meta.url));

test("a user's project gets the types that its schemas declare, and compile errors where it violates them", async () => {
  const flags = "--ignoreConfig --noEmit --strict --skipLibCheck --allowImportingTsExtensions --module nodenext";
  const args = ["node_modules/typescript/bin/tsc", ...flags.split(" "), "--types", "node"];
  const { exited, stdout } = startNode([...args, "test/integration/pipelines/usage.types.ts"], { cwd, input: "" });
  expect([await exited, stdout]).toEqual([0, []]);
});

test("the client and the member load no package but the NATS client", async () => {
  const hooks = `export function resolve(specifier, context, next) {
    if (/^node:(https?|http2)$/.test(specifier)) throw new Error(context.parentURL + " imports " + specifier);
    if (context.parentURL?.includes("/@nats-io/")) return next(specifier, context);
    if (!/^(\\.|node:|leasehold|@nats-io.transport-node$)/.test(specifier)) throw new Error(context.parentURL + " imports " + specifier);
    return next(specifier, context);
  }`;
  const program = `
    import { register } from "node:module";
    register(${JSON.stringify(`data:text/javascript,${encodeURIComponent(hooks)}`)});
    const [client, member] = [await import("leasehold"), await import("leasehold/member")];
    console.log(client.definePipelines === member.definePipelines);`;
  const { exited, stdout, stderr } = startNode(["--input-type=module", "-e", program], { cwd, input: "" });
  expect([await exited, stdout], stderr.join("\n")).toEqual([0, ["true"]]);
});
