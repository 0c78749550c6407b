// `members` and `drain`.
import type { Command } from "commander";
import { addWriteOptions } from "../common/options.ts";
import { createPoolAction } from "../common/connection.ts";
import type { PoolFlags } from "../common/connection.ts";
import { truncateText, printResult, printRows } from "../common/output.ts";
import { addViewOptions, withView } from "../common/pool-view.ts";
import type { ViewFlags } from "../common/pool-view.ts";
import { parseDuration } from "../common/values.ts";
import { Pool } from "../../sdk/client/pool.ts";

interface DrainFlags extends PoolFlags {
  readonly reason?: string;
  readonly deadline?: number;
}

function listMembers(flags: ViewFlags): Promise<void> {
  return withView(flags, async (pool) => {
    printRows(flags, await pool.members(), {
      MEMBER: (member) => member.memberId,
      ROLE: (member) => member.role,
      STATUS: ({ status, drainReason }) => (drainReason === null ? status : truncateText(`${status}: ${drainReason}`)),
      TENANT: (member) => member.tenantId,
      EXECUTION: (member) => member.executionId,
      CONTAINERS: (member) => member.containerCount,
      "POOL KEY": (member) => member.poolKey,
      "LAST HEARD": (member) => member.lastHeartbeatAtUtc,
      LABELS: ({ labels }) =>
        Object.entries(labels)
          .map((label) => label.join("="))
          .join(" ") || null,
    });
  });
}

async function drainMember(pool: Pool, memberId: string, flags: DrainFlags): Promise<void> {
  await pool.drain(memberId, flags.reason, { deadlineMs: flags.deadline });
  printResult(flags, memberId, { memberId, result: "draining" });
}

export function addMembers(program: Command): void {
  const listCommand = program.command("members").description("list members and workers, and what each holds");
  addViewOptions(listCommand, "members --pool etl").action(listMembers);

  const drainCommand = program
    .command("drain <member>")
    .description("let a member's process finish its leases, and leave the pool")
    .option("--reason <text>", "the reason to record in the ledger")
    .option(
      "--deadline <duration>",
      "requeue what still runs after this long, without counting a failure",
      parseDuration,
    );
  addWriteOptions(drainCommand, 'drain worker-3 --pool etl --reason "kernel update" --deadline 5m').action(
    createPoolAction(drainMember),
  );
}
