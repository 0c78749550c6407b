// One page of an execution's log. At the end of an unfinished log, it can wait for the next line or the outcome.
import { requireExecution } from "../../../domain/history.ts";
import { getFollowCursor, listLogEntries, LOG_START } from "../../../domain/queries/logs.ts";
import { Rejection } from "../../../protocol/errors.ts";
import { RawJson } from "../../../protocol/json.ts";
import type { Request } from "../../../protocol/operations.ts";
import { Query, queryStoredPage } from "./query.ts";

export function queryLog(request: Request<"logs">): Query {
  const { tenantId, executionId, waitMs = 0 } = request;
  const start = request.after ?? LOG_START;
  const pageQuery = queryStoredPage(request, ({ state }, after) => {
    const execution = requireExecution(state, tenantId, executionId);
    return execution instanceof Rejection ? execution : listLogEntries(state, execution, after ?? start);
  });
  return new Query((context) => {
    const execution = requireExecution(context.state, tenantId, executionId);
    if (execution instanceof Rejection) return execution;
    const followAfter = getFollowCursor(context.state, execution);
    if (followAfter === start && waitMs > 0) {
      const emptyPage = new RawJson(JSON.stringify({ entries: [], next: null, followAfter }));
      return context.longPolls.waitForLog(execution.position, waitMs, emptyPage);
    }
    const page = pageQuery.run(context);
    if (!(page instanceof RawJson)) return page;
    return new RawJson(`${page.text.slice(0, -1)},"followAfter":${JSON.stringify(followAfter)}}`);
  });
}
