// The `storage` query. It measures the stores outside the loop, and then runs again to read the state.
import type { TenantErasure } from "../../../../projections/tenant-erasures.ts";
import { describeErasure } from "../../../domain/queries/erasure.ts";
import { formatIsoTime } from "../../../domain/queries/page.ts";
import { getRemovedPositions } from "../../../domain/queries/pool.ts";
import { measureDatabaseFiles } from "../../../platform/disk-use.ts";
import type { StorageInfo } from "../../../protocol/monitoring.ts";
import { isNamedFile } from "../../../storage/checkpoints/store.ts";
import { HistoryTrimmedError } from "../../../storage/ledger/ledger.ts";
import { readEventAt } from "../../../storage/ledger/lookups.ts";
import { toRejection } from "../resources/faults.ts";
import { PendingResult, Query } from "./query.ts";
import type { QueryContext } from "./query.ts";

const MAX_LISTED_ERASURES = 20;
const WAITER_BYTES = 1_024;

type Measurements = Pick<
  StorageInfo,
  "ledger" | "projections" | "trimmedThrough" | "contentExpiredThrough" | "historySinceUtc" | "contentSinceUtc"
>;

async function measureStores({ pool, state, replica: { ledger, store } }: QueryContext): Promise<Measurements> {
  const positions = getRemovedPositions(state);
  // A removal's own record follows what it removes, so the event exists.
  const readTimeAfter = async (position: number): Promise<string> =>
    formatIsoTime((await readEventAt(ledger, pool, position + 1))!.at);
  return {
    ...positions,
    historySinceUtc: await readTimeAfter(positions.trimmedThrough),
    contentSinceUtc: await readTimeAfter(positions.contentExpiredThrough),
    ledger: (await ledger.measureDiskUse?.()) ?? null,
    projections: isNamedFile(store.path) ? await measureDatabaseFiles(store.path) : null,
  };
}

function rankErasure({ completedAt, manualStep }: TenantErasure): number {
  if (completedAt === undefined) return 0;
  return manualStep === undefined ? 2 : 1;
}

function describeStorage({ state, maintenance }: QueryContext, measurements: Measurements): StorageInfo {
  const { retentionMs, contentRetentionMs } = state.settings.pool;
  const { lastSnapshot } = state.retention.current;
  const erasures = [...state.tenantErasures.table.values()];
  erasures.sort((a, b) => rankErasure(a) - rankErasure(b) || b.position - a.position);
  return {
    ...measurements,
    snapshot: lastSnapshot === undefined ? null : { position: lastSnapshot.head.position, bytes: lastSnapshot.bytes },
    retentionMs,
    contentRetentionMs,
    position: state.progress.position,
    pendingRemovalCount: state.retention.pendingRemovals.size,
    progress: maintenance.progress ?? null,
    problem: maintenance.failure?.message ?? null,
    erasures: erasures.slice(0, MAX_LISTED_ERASURES).map((erasure) => describeErasure(state, erasure, maintenance)),
    erasureCount: erasures.length,
  };
}

export function queryStorage(): Query {
  let measurements: Measurements | undefined;
  return new Query((context) => {
    if (measurements !== undefined) return describeStorage(context, measurements);
    return new PendingResult(WAITER_BYTES, (resume) => {
      measureStores(context).then(
        (result) => {
          measurements = result;
          resume();
        },
        // After a concurrent trim, the next run measures from the new start.
        (error: unknown) => resume(error instanceof HistoryTrimmedError ? undefined : toRejection(error)),
      );
    });
  });
}
