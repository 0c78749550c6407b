// Drives parents and children through a `Driver`, by execution id. All of them belong to the tenant "a".
import type { Fields } from "../../src/protocol/operations.ts";
import { Driver } from "./driver.ts";

type Child = Partial<Fields<"submit">> & { executionId: string };

export class FamilyDriver extends Driver {
  readonly member;

  constructor(slots = 1, config: Fields<"configure"> = {}) {
    super({ retries: 0, ...config });
    this.member = this.registerProcess("m", { slots });
  }

  listRunningIds() {
    return this.member.listLeases().map(({ executionId }) => executionId!);
  }

  getToken(executionId: string) {
    const { token, status } = this.state.executions.get("a", executionId)!;
    if (token === undefined) throw new Error(`${executionId} is ${status}, not leased`);
    return token;
  }

  getStatus(executionId: string) {
    return this.getExecution("a", executionId).status;
  }

  submitChildren(parentId: string, ...children: (string | Child)[]) {
    const submit = children.map((child) => ({
      pipeline: "sync",
      ...(typeof child === "string" ? { executionId: child } : child),
    }));
    return this.member.sendRequest("commit", { token: this.getToken(parentId), submit });
  }

  release(executionId: string, outcome: Fields<"release">["outcome"] = "completed", fields = {}) {
    return this.member.sendRequest("release", { token: this.getToken(executionId), outcome, ...fields }).next;
  }

  waitForChildren(parentId: string, ...children: (string | Child)[]) {
    if (children.length > 0) this.submitChildren(parentId, ...children);
    return this.release(parentId, "returned", { reason: "children" });
  }

  listChildren(parentId: string, paging = {}) {
    return this.member.sendRequest("listChildren", { token: this.getToken(parentId), ...paging });
  }

  cancel(executionId: string) {
    return this.sendRequest("cancel", { tenantId: "a", executionId });
  }

  retry(executionId: string) {
    return this.sendRequest("retry", { tenantId: "a", executionId });
  }
}
