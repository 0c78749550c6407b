// The instances that have state, from the keys of the checkpoint's rows.
import type { PoolState } from "../../../projections/pool-state.ts";
import { joinKey, KEY_SEPARATOR } from "../../../projections/tables.ts";
import type { Checkpoint } from "../../../projections/tables.ts";
import type { InstanceInfo } from "../../protocol/monitoring.ts";
import type { ScanResult, TenantPaging } from "./page.ts";

/** Sorts after `KEY_SEPARATOR`, and before every character of an id. */
const AFTER_SEPARATOR = "\v";
/** Reading this many keys takes about as long as reading one row. */
const KEYS_PER_ROW = 16;

/** By tenant, then by instance. After each batch of keys, it seeks past the last instance's remaining ones. */
export function* listInstanceEntries(
  { state, store }: { readonly state: PoolState; readonly store: Pick<Checkpoint, "listKeys"> },
  { tenantId: tenantFilter, after }: TenantPaging,
): Generator<ScanResult> {
  const prefix = tenantFilter === undefined ? "" : joinKey(tenantFilter, "");
  let previousKey = after?.startsWith(prefix) ? after : prefix;
  for (;;) {
    const keys = store.listKeys(state.instanceState.table.name, prefix, previousKey + AFTER_SEPARATOR);
    if (keys.length === 0) return;
    for (const [instanceKey, group] of Map.groupBy(keys, (key) => key.slice(0, key.lastIndexOf(KEY_SEPARATOR)))) {
      const [tenantId, instance] = instanceKey.split(KEY_SEPARATOR) as [string, string];
      const info: InstanceInfo = {
        tenantId,
        instance,
        isPaused: state.instancePauses.isPaused({ tenantId, instance }),
        ownerExecutionId: state.instances.get(tenantId, instance)?.owner?.executionId ?? null,
      };
      yield [instanceKey, JSON.stringify(info), Math.ceil(group.length / KEYS_PER_ROW)];
      previousKey = instanceKey;
    }
  }
}
