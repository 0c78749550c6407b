// Resolves `--data`, `--ledger` and `--pool` to an open ledger and a pool in it.
import { getLedgerLocation } from "../storage/data-location.ts";
import { checkNotImporting } from "../storage/ledger/importing.ts";
import type { Ledger } from "../storage/ledger/ledger.ts";
import { openLedger } from "../storage/open-ledger.ts";
import { LeaseholdError } from "../protocol/errors.ts";
import { validatePoolName } from "../protocol/ids.ts";

const MAX_NAMED_POOLS = 10;

export interface LedgerFlags {
  readonly data: string;
  /** May contain a password, so it is never printed. */
  readonly ledger?: string | undefined;
  readonly pool?: string | undefined;
}

export async function withLedger<Result>(
  flags: LedgerFlags,
  action: (ledger: Ledger) => Promise<Result>,
  { isReadOnly = true } = {},
): Promise<Result> {
  const ledger = await openLedger(getLedgerLocation({ dataDir: flags.data, ledger: flags.ledger }), { isReadOnly });
  try {
    return await action(ledger);
  } finally {
    await ledger.close();
  }
}

function formatPoolNames(pools: readonly string[]): string {
  return pools.slice(0, MAX_NAMED_POOLS).join(", ") + (pools.length > MAX_NAMED_POOLS ? ", …" : "");
}

/** Returns `pool`, or all pools if it is undefined. The result is never empty. */
export async function selectPools(ledger: Ledger, pool: string | undefined): Promise<string[]> {
  if (pool !== undefined) validatePoolName(pool);
  const pools = await ledger.listPools();
  if (pools.length === 0) throw new LeaseholdError("pool_not_found", "the ledger holds no pool yet");
  if (pool === undefined) return pools;
  if (pools.includes(pool)) return [pool];
  throw new LeaseholdError("pool_not_found", `the ledger has no pool "${pool}"; it has ${formatPoolNames(pools)}`);
}

/** `--pool` is optional if the ledger has only one pool. */
export async function selectOnePool(ledger: Ledger, pool: string | undefined): Promise<string> {
  const pools = await selectPools(ledger, pool);
  if (pools.length === 1) return pools[0]!;
  throw new LeaseholdError("invalid_request", `--pool: choose one of ${formatPoolNames(pools)}`);
}

export function withStoredPool<Result>(
  flags: LedgerFlags,
  action: (ledger: Ledger, pool: string) => Promise<Result>,
): Promise<Result> {
  return withLedger(flags, async (ledger) => {
    const pool = await selectOnePool(ledger, flags.pool);
    await checkNotImporting(ledger, pool);
    return action(ledger, pool);
  });
}
