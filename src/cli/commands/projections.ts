import type { Command } from "commander";
import { addCommand } from "../common/options.ts";
import type { ProjectionsFlags } from "./projections-actions.ts";

const loadActions = () => import("./projections-actions.ts");

export function addProjections(program: Command): void {
  const projections = program
    .command("projections")
    .description("list, rebuild and verify the stored projections, with or without a controller");
  const addSubcommand = (usage: string, description: string, example: string): Command =>
    addCommand(projections, usage, description, "data", "ledger", "pool", "json").addHelpText(
      "after",
      `\nWithout --pool it covers every pool.\n\nExample:\n  leasehold projections ${example}`,
    );

  addSubcommand("list", "show each projection's position, and how many events it lags", "list --pool etl").action(
    async (flags: ProjectionsFlags) => (await loadActions()).listProjections(flags),
  );

  addSubcommand(
    "rebuild [name]",
    "replay the ledger into a new store and swap it in, while the pool is served; " +
      "projections are folded together, so the others are rebuilt with the named one",
    "rebuild --pool etl",
  ).action(async (name: string | undefined, flags: ProjectionsFlags) =>
    (await loadActions()).rebuildProjections(name, flags),
  );

  addSubcommand(
    "verify",
    "compare what is stored with a replay, and exit with 1 at the first difference",
    "verify --data /var/lib/leasehold",
  ).action(async (flags: ProjectionsFlags) => (await loadActions()).verifyProjections(flags));
}
