// A lease's view of the children of its run.
import type { ChildCounts } from "../../events/catalog.ts";
import type { ExecutionInfo } from "../../protocol/results.ts";
import { iteratePages } from "../rpc/pages.ts";
import type { LeaseHandle } from "./lease-handle.ts";
import type { Yielded } from "./lease.ts";

/** Each page is serialized in one step of the controller's loop. */
const CHILDREN_PER_PAGE = 500;

export const NO_CHILDREN: Readonly<ChildCounts> = Object.freeze({ total: 0, completed: 0, failed: 0, cancelled: 0 });

/** What `waitForChildren` returns. It is a registered symbol, so that every copy of this package recognizes it. */
export const WAITING_FOR_CHILDREN = Symbol.for("leasehold.waitForChildren") as unknown as Yielded;

export async function* listChildren(leaseHandle: LeaseHandle): AsyncGenerator<ExecutionInfo> {
  for await (const page of iteratePages((paging) => leaseHandle.call("listChildren", paging), CHILDREN_PER_PAGE))
    yield* page;
}
