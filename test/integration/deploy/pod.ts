// Runs the container of a rendered workload as a plain process, with what a kubelet would give it.
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect } from "vitest";
import { CLI, startNode } from "../../support/processes.ts";
import { createTempDir } from "../../support/temp-dir.ts";

export type Secrets = Record<string, Record<string, string>>;

/** Kubernetes replaces `$(NAME)` if the variable is defined, and `$$` with `$`. */
export function expandVariables(text: string, variables: Record<string, string>) {
  return text.replaceAll(/\$\$|\$\(([^)]*)\)/g, (match, name) =>
    name === undefined ? "$" : (variables[name] ?? match),
  );
}

function resolveEnvironment(container: any, secrets: Secrets) {
  const variables = Object.assign(
    {},
    ...(container.envFrom ?? []).map(({ secretRef }: any) => secrets[secretRef.name]),
  );
  for (const { name, value, valueFrom } of container.env) {
    const reference = valueFrom?.secretKeyRef;
    variables[name] = reference ? secrets[reference.name]![reference.key] : expandVariables(value, variables);
  }
  return variables as Record<string, string>;
}

/** Each mount is a directory under `root`, so a pod that is started with the same `root` has the same volumes. */
export async function startPod(workload: any, secrets: Secrets, root = createTempDir()) {
  const { containers, volumes, terminationGracePeriodSeconds } = workload.spec.template.spec;
  const [container] = containers;
  for (const { name, mountPath } of container.volumeMounts) {
    mkdirSync(join(root, mountPath), { recursive: true });
    const secretName = volumes.find((volume: any) => volume.name === name)?.secret?.secretName;
    for (const [key, content] of Object.entries(secrets[secretName] ?? {}))
      writeFileSync(join(root, mountPath, key), content);
  }
  // The mounts at /data and /etc/leasehold move under `root`, and the pod's port to a free one on the loopback address.
  const [{ name: portName, containerPort }] = container.ports;
  const relocate = (text: string) =>
    text
      .replace(/(?<=^|=)(?=\/data$|\/etc\/leasehold\/)/, root)
      .replace(/(?<=host=)0\.0\.0\.0$/, "127.0.0.1")
      .replace(new RegExp(`(?<=port=)${containerPort}$`), "0");
  const variables = resolveEnvironment(container, secrets);
  const env = Object.fromEntries(Object.entries(variables).map(([name, value]) => [name, relocate(value)]));
  const args = container.args.map((arg: string) => relocate(expandVariables(arg, variables)));
  expect(container.command).toEqual(["leasehold"]);
  expect(args.join(" ")).toMatch(/host=127\.0\.0\.1 \S+port=0\b/);

  const process = startNode([CLI, ...args], { env, cwd: root });
  const url = /http:\/\/[\d.:]+/.exec(await process.waitForLine(/http:\/\/127\.0\.0\.1/))![0];
  async function runProbe(probeName: string) {
    const { path, port } = container[probeName].httpGet;
    expect(port).toBe(portName);
    return (await fetch(url + path)).status;
  }
  for (const probeName of ["startupProbe", "livenessProbe", "readinessProbe"])
    await expect.poll(() => runProbe(probeName)).toBe(200);

  return {
    url,
    runProbe,
    /** Runs a command as `kubectl exec` does. */
    async runCommand(...commandArgs: string[]) {
      const command = startNode([CLI, ...commandArgs], { env, cwd: root });
      expect(await command.exited, command.stderr.join("\n")).toBe(0);
      return command.stdout.join("\n");
    },
    /** Resolves with the exit code, or with null if the grace period ended first. The preStop sleep is only deducted. */
    terminate() {
      const graceSeconds = terminationGracePeriodSeconds - (container.lifecycle?.preStop.sleep.seconds ?? 0);
      const timer = setTimeout(() => process.sendSignal("SIGKILL"), graceSeconds * 1000);
      return process.kill("SIGTERM").finally(() => clearTimeout(timer));
    },
  };
}
