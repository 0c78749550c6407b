import type { Command } from "commander";
import { LeaseholdError, quoteValue } from "../../protocol/errors.ts";
import { addWriteOptions, addCommand } from "../common/options.ts";
import { withPool } from "../common/connection.ts";
import { truncateText, printResult, printJson, printLine, printRows } from "../common/output.ts";
import { addViewOptions, withView } from "../common/pool-view.ts";
import type { ViewFlags } from "../common/pool-view.ts";
import { addInstanceList } from "./monitoring.ts";

interface StateFlags extends ViewFlags {
  readonly tenant: string;
  readonly instance: string;
}

function listState(flags: StateFlags): Promise<void> {
  return withView(flags, async (pool) => {
    const entries = await pool.state({ tenantId: flags.tenant, instance: flags.instance });
    printRows(flags, entries, { NAME: ({ name }) => name, VALUE: ({ value }) => truncateText(value) });
  });
}

function getState(name: string, flags: StateFlags): Promise<void> {
  const { tenant: tenantId, instance } = flags;
  return withView(flags, async (pool) => {
    const entry = (await pool.state({ tenantId, instance })).find((each) => each.name === name);
    if (entry === undefined) {
      const owner = `instance ${quoteValue(instance)} of tenant ${quoteValue(tenantId)}`;
      throw new LeaseholdError("not_found", `${owner} has no state named ${quoteValue(name)}`);
    }
    if (flags.json) printJson(entry);
    else printLine(entry.value);
  });
}

function writeState(name: string, value: string | null, flags: StateFlags): Promise<void> {
  const { tenant: tenantId, instance } = flags;
  return withPool(flags, async (pool) => {
    await pool.setState({ tenantId, instance, name, value });
    printResult(flags, name, { tenantId, instance, name, result: value === null ? "deleted" : "set" });
  });
}

export function addState(program: Command): void {
  const state = program.command("state").description("read or repair the state that an instance holds");

  addInstanceList(state);

  const addSubcommand = (usage: string, description: string): Command =>
    addCommand(state, usage, description, "requiredTenant").requiredOption(
      "--instance <name>",
      "the instance, or a container's id",
    );
  const exampleFlags = "--pool etl --tenant acme --instance shop";

  const listCommand = addSubcommand("list", "list an instance's names and values");
  addViewOptions(listCommand, `state list ${exampleFlags}`).action(listState);

  const getCommand = addSubcommand("get <name>", "print one value in full");
  addViewOptions(getCommand, `state get cursor ${exampleFlags}`).action(getState);

  const setCommand = addSubcommand("set <name> <value>", "write a value; rejected while the instance is leased");
  addWriteOptions(setCommand, `state set cursor 4200 ${exampleFlags}`).action(writeState);

  const deleteCommand = addSubcommand("delete <name>", "delete a value; rejected while the instance is leased");
  addWriteOptions(deleteCommand, `state delete cursor ${exampleFlags}`).action((name: string, flags: StateFlags) =>
    writeState(name, null, flags),
  );
}
