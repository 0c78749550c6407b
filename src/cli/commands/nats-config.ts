import { join } from "node:path";
import { InvalidArgumentError } from "commander";
import type { Command } from "commander";
import type { UserSpec } from "../nats-config/users.ts";
import { ID_RULE, isId, POOL_NAME_RULE } from "../../protocol/ids.ts";
import { POOL_NAME } from "../../protocol/limits.ts";
import { addExamples, addOptions } from "../common/options.ts";
import { printJson, printDiagnostic } from "../common/output.ts";
import type { JsonFlag } from "../common/output.ts";
import { createCollector } from "../common/values.ts";

interface NatsConfigFlags extends JsonFlag {
  readonly data: string;
  readonly keys?: string;
  readonly pool?: string[];
  readonly tenant?: string[];
  readonly process?: UserSpec["processes"];
  readonly subscriber?: UserSpec["subscribers"];
}

function parseName(text: string): string {
  if (POOL_NAME.test(text)) return text;
  throw new InvalidArgumentError(`A name ${POOL_NAME_RULE}.`);
}

function parseId(text: string): string {
  if (isId(text)) return text;
  throw new InvalidArgumentError(`An id ${ID_RULE}.`);
}

function parsePoolAndId(text: string): UserSpec["processes"][number] {
  const slash = text.indexOf("/");
  return slash < 0
    ? { pool: parseName(text) }
    : { pool: parseName(text.slice(0, slash)), id: parseId(text.slice(slash + 1)) };
}

function parsePoolAndName(text: string): UserSpec["subscribers"][number] {
  const { pool, id: name } = parsePoolAndId(text);
  if (name === undefined) throw new InvalidArgumentError("Specify the pool and a name, as in etl/billing.");
  return { pool, name: parseName(name) };
}

async function printNatsConfig(flags: NatsConfigFlags): Promise<void> {
  const [{ formatBrokerConfig }, { ensureUserKeys }, { createUsers }] = await Promise.all([
    import("../nats-config/broker-config.ts"),
    import("../nats-config/key-files.ts"),
    import("../nats-config/users.ts"),
  ]);
  const { pool: pools = [], tenant: tenants = [], process: processes = [], subscriber: subscribers = [] } = flags;
  const dir = flags.keys ?? join(flags.data, "keys");
  const users = ensureUserKeys(dir, createUsers({ pools, tenants, processes, subscribers }));
  const config = formatBrokerConfig(users);
  if (flags.json) return printJson({ config, users });
  process.stdout.write(config);
  printDiagnostic(`The users' secret keys are in ${dir}.`);
}

export function addNatsConfig(program: Command): void {
  const command = program
    .command("nats-config")
    .description("print the broker's users and permissions: a controller, an operator, and those named here")
    .option("--tenant <id>", "a user for this tenant; may be repeated", createCollector(parseId))
    .option(
      "--process <pool[/id]>",
      "a user for one process, or for any in the pool; may be repeated",
      createCollector(parsePoolAndId),
    )
    .option(
      "--subscriber <pool/name>",
      "a user that follows a pool's events; may be repeated",
      createCollector(parsePoolAndName),
    )
    .option(
      "--pool <name>",
      "restrict the tenants to this pool; may be repeated (default: all)",
      createCollector(parseName),
    )
    .option(
      "--keys <dir>",
      "the directory of the users' keys; missing keys are generated (default: keys in the data directory)",
    )
    .action(printNatsConfig);
  addOptions(command, "json", "data");
  addExamples(command, "nats-config --tenant acme --process etl --subscriber etl/billing > accounts.conf");
}
