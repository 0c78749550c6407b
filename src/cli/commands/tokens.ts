// The commands for HTTP tokens. Without `--url` they use the ledger directly, and so need no running controller.
import { InvalidArgumentError, Option } from "commander";
import type { Command } from "commander";
import { DEFAULT_HOST, DEFAULT_PORT } from "../../server/http/address.ts";
import { findToken, getTokenPath } from "../../server/http/token-file.ts";
import { LeaseholdError } from "../../protocol/errors.ts";
import { validateId } from "../../protocol/ids.ts";
import { tokenScope } from "../../protocol/tokens.ts";
import type { TokenManager, TokenScope } from "../../protocol/tokens.ts";
import { TokenSigner } from "../../server/tokens/signer.ts";
import { getUserName } from "../common/connection.ts";
import type { TenantFlags } from "../common/connection.ts";
import { readEnvFile } from "../common/env-file.ts";
import { UsageError } from "../common/exit.ts";
import { addExamples, addCommand, addOptions } from "../common/options.ts";
import { printJson, printLine } from "../common/output.ts";
import { addPagingOptions, printPage, readPages } from "../common/paging.ts";
import type { PagingFlags } from "../common/paging.ts";
import { parseDuration } from "../common/values.ts";
import type { LedgerFlags } from "../../audit/source.ts";
import { TokenClient } from "../../sdk/client/tokens.ts";

interface TokenFlags extends TenantFlags, LedgerFlags {
  readonly url?: string;
}

interface IssueFlags extends TokenFlags {
  readonly scope: TokenScope;
  readonly expiresIn?: number;
}

const createUrlOption = (description: string): Option =>
  new Option("--url <url>", description).env("LEASEHOLD_HTTP_URL");

function readSecret(dataDir: string): string {
  const secret = findToken(dataDir);
  if (secret !== undefined) return secret;
  const fix = "specify a controller's data directory with --data, or set LEASEHOLD_HTTP_TOKEN";
  throw new LeaseholdError("not_found", `there is no ${getTokenPath(dataDir)}; ${fix}`);
}

async function withTokenManager<Result>(
  command: Command,
  action: (manager: TokenManager) => Promise<Result>,
): Promise<Result> {
  const flags = command.opts<TokenFlags>();
  const actor = validateId("--actor", flags.actor ?? getUserName());
  if (flags.url && command.getOptionValueSource("ledger") !== "cli") {
    return action(new TokenClient({ url: flags.url, token: readSecret(flags.data), actor }));
  }
  const [{ withLedger }, { AccessStream }, { LedgerTokenManager }] = await Promise.all([
    import("../../audit/source.ts"),
    import("../../storage/tokens/access-stream.ts"),
    import("../../server/tokens/ledger-token-manager.ts"),
  ]);
  // Opening for writing would create a missing ledger, and a revocation there would reach no controller.
  await withLedger(flags, async () => {}).catch((cause: NodeJS.ErrnoException) => {
    if (cause.code !== "ledger_not_found") throw cause;
    const fix = "tokens are recorded in the controllers' ledger; specify it with --data or --ledger, or specify --url";
    throw new LeaseholdError("not_found", `${cause.message.split("; ")[0]}; ${fix}`, { cause });
  });
  const getSigner = (): TokenSigner => new TokenSigner(readSecret(flags.data));
  return withLedger(
    flags,
    (ledger) => action(new LedgerTokenManager(new AccessStream(ledger), getSigner, { subject: "cli", name: actor })),
    { isReadOnly: false },
  );
}

function parseLifetime(text: string): number {
  const lifetimeMs = text === "never" ? Infinity : parseDuration(text);
  if (lifetimeMs > 0) return lifetimeMs;
  throw new InvalidArgumentError("Specify a duration above 0, or never.");
}

async function issueToken(flags: IssueFlags, command: Command): Promise<void> {
  const { tenant: tenantId, scope, pool, expiresIn } = flags;
  if (scope === "metrics" && (tenantId ?? pool) !== undefined) {
    throw new UsageError("--scope metrics takes neither --tenant nor --pool");
  }
  if (scope !== "metrics" && tenantId === undefined)
    throw new UsageError("--tenant: is required unless --scope is metrics");
  const expiresInMs = expiresIn === Infinity ? null : expiresIn;
  const issued = await withTokenManager(command, (manager) => manager.issue({ tenantId, scope, pool, expiresInMs }));
  if (flags.json) printJson(issued);
  else printLine(issued.token);
}

async function listTokens(flags: TokenFlags & PagingFlags, command: Command): Promise<void> {
  const page = await withTokenManager(command, (manager) =>
    readPages(flags, (paging) => manager.list({ tenantId: flags.tenant, ...paging })),
  );
  printPage(flags, page, {
    ID: (token) => token.tokenId,
    TENANT: (token) => token.tenantId,
    SCOPE: (token) => token.scope,
    POOL: (token) => token.pool,
    ISSUED: (token) => token.issuedAtUtc,
    BY: (token) => token.issuedBy,
    EXPIRES: (token) => token.expiresAtUtc ?? "never",
    REVOKED: (token) => token.revokedAtUtc,
  });
}

async function revokeTokens(tokenId: string | undefined, flags: TokenFlags, command: Command): Promise<void> {
  const { tenant: tenantId } = flags;
  if ((tokenId === undefined) === (tenantId === undefined)) throw new UsageError("specify either an id or --tenant");
  const result = await withTokenManager(command, (manager) => manager.revoke({ tokenId, tenantId }));
  if (flags.json) printJson(result);
  else if (tokenId !== undefined) printLine(`${tokenId}: revoked`);
  else printLine(`${tenantId}: all tokens revoked, ${result.revokedCount} of them listed as valid`);
}

async function printDashboardLink(flags: TokenFlags): Promise<void> {
  const url = flags.url || readEnvFile(flags.data).httpUrl || `http://${DEFAULT_HOST}:${DEFAULT_PORT}`;
  if (!/^https?:\/\/[^\s?#]+$/.test(url)) throw new UsageError("--url: specify a URL such as http://127.0.0.1:8470");
  printLine(await new TokenSigner(readSecret(flags.data)).createSignInLink(url));
}

function addLocationOptions(command: Command, ...examples: string[]): Command {
  addOptions(command, "json", "data", "ledger").addOption(
    createUrlOption("go through this controller instead of the ledger"),
  );
  return addExamples(command, ...examples);
}

export function addTokens(program: Command): void {
  const dashboard = addCommand(program, "dashboard", "print a link that opens the dashboard, signed in for 12 hours");
  addOptions(dashboard.addOption(createUrlOption("a controller's HTTP address")), "data");
  addExamples(dashboard, "dashboard", "dashboard --url https://leasehold.example.com").action(printDashboardLink);

  const token = program.command("token").description("issue, list and revoke HTTP tokens");
  addExamples(token, "token --tenant acme --scope submit --pool etl --expires-in 30d", "token --scope metrics");

  const issue = token
    .command("issue", { isDefault: true })
    .description("print a new token for one tenant, or for /metrics (the default subcommand)")
    .addOption(new Option("--scope <scope>", "what it allows").choices(tokenScope.options).default("manage"))
    .option("--pool <name>", "the only pool that it reaches (default: all)")
    .option("--expires-in <duration>", "its lifetime, or never (default: 90d)", parseLifetime);
  addLocationOptions(addOptions(issue, "tenant", "actor"), "token issue --tenant acme --scope read").action(issueToken);

  const list = addCommand(token, "list", "list the unexpired tokens", "tenant");
  addLocationOptions(addPagingOptions(list), "token list --tenant acme").action(listTokens);

  const revoke = token
    .command("revoke")
    .description("revoke one token, or all that a tenant has, on every controller")
    .argument("[id]", "the token's id, from `token list`");
  addOptions(revoke, "tenant", "actor");
  addLocationOptions(revoke, "token revoke 5f0c2a9e71b3d846", "token revoke --tenant acme").action(revokeTokens);
}
