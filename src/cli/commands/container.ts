import type { Command } from "commander";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import type { ContainerInfo } from "../../protocol/results.ts";
import { addWriteOptions, addCommand } from "../common/options.ts";
import { createPoolAction } from "../common/connection.ts";
import type { PoolFlags } from "../common/connection.ts";
import { truncateText, printResult, printJson, printRows, printTable } from "../common/output.ts";
import type { Columns } from "../common/output.ts";
import { addViewOptions, withView } from "../common/pool-view.ts";
import type { ViewFlags } from "../common/pool-view.ts";
import { parseJsonArgument } from "../common/values.ts";
import type { JsonArgument } from "../common/values.ts";
import { Pool } from "../../sdk/client/pool.ts";

interface ContainerFlags extends PoolFlags {
  readonly tenant: string;
  readonly metadata?: JsonArgument;
  readonly poolKey?: string;
}

const COLUMNS: Columns<ContainerInfo> = {
  TENANT: (container) => container.tenantId,
  CONTAINER: (container) => container.containerId,
  STATUS: (container) => container.status,
  WORKER: (container) => container.workerId,
  SINCE: (container) => container.sinceUtc,
  FAILURES: ({ failures, error }) => (error === null ? failures : truncateText(`${failures}: ${error.message}`)),
  METADATA: ({ metadata }) => ((metadata ?? null) === null ? null : truncateText(JSON.stringify(metadata))),
};

async function ensureContainer(pool: Pool, containerId: string, flags: ContainerFlags): Promise<void> {
  const { tenant: tenantId, metadata, poolKey } = flags;
  const container = await pool.ensureContainer({ tenantId, containerId, metadata: metadata?.value, poolKey });
  if (flags.json) printJson(container);
  else printTable([container], COLUMNS);
}

async function removeContainer(pool: Pool, containerId: string, flags: ContainerFlags): Promise<void> {
  const { tenant: tenantId } = flags;
  const result = await pool.removeContainer({ tenantId, containerId });
  if (result === "not_found") {
    throw new LeaseholdError(result, `tenant ${quoteValue(tenantId)} has no container ${quoteValue(containerId)}`);
  }
  printResult(flags, containerId, { tenantId, containerId, result });
}

function listContainers(flags: ViewFlags): Promise<void> {
  return withView(flags, async (pool) => printRows(flags, await pool.containers({ tenantId: flags.tenant }), COLUMNS));
}

export function addContainer(program: Command): void {
  const container = program.command("container").description("ensure, remove or list long-lived jobs");

  const ensureCommand = addCommand(
    container,
    "ensure <container>",
    "create a container; changing its metadata restarts it",
    "requiredTenant",
  )
    .option("--metadata <json>", "the container's definition", parseJsonArgument)
    .option("--pool-key <key>", "run only on workers that have this key");
  addWriteOptions(
    ensureCommand,
    `container ensure orders --pool etl --tenant acme --metadata '{"table":"orders"}'`,
  ).action(createPoolAction(ensureContainer));

  const removeCommand = addCommand(
    container,
    "remove <container>",
    "stop and remove a container; its state stays",
    "requiredTenant",
  );
  addWriteOptions(removeCommand, "container remove orders --pool etl --tenant acme").action(
    createPoolAction(removeContainer),
  );

  const listCommand = addCommand(container, "list", "list containers and their workers", "tenant");
  addViewOptions(listCommand, "container list --pool etl").action(listContainers);
}
